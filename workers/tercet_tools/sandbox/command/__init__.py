"""Runs an MCP server's command confined.

worker (spec.py) -> a supervisor per command (supervisor.py, tracer.py) -> the command
"""
