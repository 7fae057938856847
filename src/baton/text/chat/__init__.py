"""How a model reads and writes a chat: histories that fit its template, and its reasoning and tool calls."""
