"""The custom resources as pydantic models. `make generate` writes the CRDs and the field reference from them.

To add a manifest field, declare it with a docstring in its section's class, starting from `pool.py`. Then
use it in the engine's driver (`engines/`), in `roles.py`, or in the operator's `render/`.
"""
