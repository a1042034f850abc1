"""`tercet bench`: a load generator for any OpenAI-compatible server. Start at `benchmark.py`."""
