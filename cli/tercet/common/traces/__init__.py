"""Recorded traffic, which `tercet bench` replays and `tercet plan` simulates. Start at `reader.py`."""
