"""Access to Kubernetes: the API client, the informer cache, kinds, and the names of a pool's objects."""
