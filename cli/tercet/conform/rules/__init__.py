"""The conformance rules, grouped by what they test. `base.py` says how to write one."""
