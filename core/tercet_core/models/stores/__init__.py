"""The places that a model's files come from: the hub, S3, OCI registries and claims."""
