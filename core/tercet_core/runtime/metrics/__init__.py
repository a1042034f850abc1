"""Prometheus metrics: a module of definitions for each role, and `server`, which serves them.

Each role has a class whose attributes are its metrics. Label values come from the pool's settings or from
fixed sets, so that clients cannot create series. The number of tenant labels is capped.
"""
