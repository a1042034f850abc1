"""Where tools come from. `base.py` has the interface that each kind of provider implements."""
