"""Providers for MCP servers, which are reached at a URL or started as a command."""
