"""The way to the pool's tool workers."""
