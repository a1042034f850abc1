"""A tool worker. See docs/agents.md.

gRPC (service.py), MCP (endpoint.py) -> a queue for each source (desk.py) -> python.py, tenants.py, remote.py
"""
