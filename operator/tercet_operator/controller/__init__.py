"""The control loop. `pool_controller` decides when a pool is reconciled, and `reconciler` does it."""
