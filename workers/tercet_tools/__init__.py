"""The tool worker, which runs agents' tool calls. See docs/agents/tools.md.

A call goes down these layers:

    server.py        starts, drains and stops the process
    service/         gRPC for gateways, MCP for `/mcp`, and the load report
    dispatcher.py    queues each call for its provider, fairly between tenants
    providers/       the built-in `python` tool, and connections to MCP servers
    sandbox/         confines Python code and MCP commands
"""
