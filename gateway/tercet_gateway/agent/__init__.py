"""The agent loop: the model calls tools, the pool runs them, and the model goes on."""
