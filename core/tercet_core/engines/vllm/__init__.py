"""A role on vLLM: from the manifest (role.py), checked (pair.py), to a command (command.py)."""
