"""The clients of the pool's tool workers."""
