"""The conformance rules, by subject. `base.py` says how to write one."""
