"""The gateway: speaks HTTP and text to clients and token ids to workers, and owns every request."""
