"""Renders a conversation and its tools as the text of a prompt."""
