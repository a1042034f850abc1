"""Prefill and decode workers. They run models, and own nothing but caches.

Each layer imports only those after it:

    server.py -> service -> kv_transfer -> engine -> kv_cache -> models -> scheduling -> backends
"""
