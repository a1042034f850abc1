"""Worker groups, and the drivers that say how each engine runs one. `registry.py` lists the engines."""
