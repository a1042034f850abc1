"""Who is calling and what they use: API keys, the context of a request, and its usage record."""
