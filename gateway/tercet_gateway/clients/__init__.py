"""Finds workers and talks to them. Only this package knows the engines' names and messages.

A new engine gets a sub-package with a `WorkerClient`, and an entry in `registry.ENGINE_CLIENTS`.
"""
