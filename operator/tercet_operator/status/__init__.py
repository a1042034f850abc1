"""A pool's status: conditions, pod diagnosis, the reports that pods give, and Events."""
