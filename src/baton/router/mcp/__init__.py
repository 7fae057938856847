"""MCP servers that the operator lists, and the loop that runs their tools for `/v1/responses`."""
