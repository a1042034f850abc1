"""`tercet up`: a pool as processes on this machine. Start at `up.py`."""
