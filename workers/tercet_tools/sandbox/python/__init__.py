"""Runs one call of the `python` tool in processes of its own.

    worker (client.py) -> launcher (launcher.py) -> a supervisor per call (supervisor.py) -> program.py

The kernel enforces what the code may do (confinement.py). The supervisor enforces how much (usage.py).
"""
