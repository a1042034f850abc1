"""Chooses a sequence's workers from what they cache and how busy they are. There is no I/O here.

`router.route` filters, scores and picks. A new routing rule is one function: in filters.py if it rules
workers out, or in scorers.py if it prefers some.
"""
