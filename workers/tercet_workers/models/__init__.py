"""A worker's models: fingerprinting and loading their weights, and swapping them in and out of memory."""
