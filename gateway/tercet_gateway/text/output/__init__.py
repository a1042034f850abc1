"""Turns generated tokens into a reply's text, reasoning and tool calls, as they arrive."""
