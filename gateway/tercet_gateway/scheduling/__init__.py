"""When each sequence starts on a worker: the queues, reservations on workers, and the load report."""
