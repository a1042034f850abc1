"""Runs an MCP server's command confined. The worker starts a supervisor (`spec.py`), which starts it."""
