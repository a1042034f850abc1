"""Chooses a sequence's workers from what they cache and how busy they are. There is no I/O here.

`router.route` filters, scores and picks. A new routing rule is one function: in filters.py if it rules out
decode workers, or in scorers.py if it prefers some of either role. `router._prefill_workers` rules out
prefill workers. A rule that needs a new fact reads it from `WorkerState`, which the worker's client fills.
"""
