"""What a tool worker serves: gRPC for gateways, MCP for `/mcp`, and a report for the operator."""
