"""Pure functions from a pool to its Kubernetes objects. `pool.render_pool` is the entry point."""
