"""Tells gateways which KV pages a vLLM server holds.

vLLM's KV events hold every prompt, and it has no snapshot of them. So they are read inside the server, and
gateways get only page keys: all of them first, and then each change.

`subscriber.py` reads one engine's events, `pages.py` turns them into keys, `reporter.py` writes those to
each reader, and `middleware.py` serves that on the server's own port.
"""
