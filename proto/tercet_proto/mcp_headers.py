"""The headers by which a gateway cancels a call on a tool worker's `/mcp`."""

CALL_HEADER = "x-tercet-mcp-call"
"""A name for this call. A call that has one goes on if its connection closes."""
CANCEL_HEADER = "x-tercet-mcp-cancel"
"""Stops the calls whose names begin so. The worker answers 202 and does not read the body."""
