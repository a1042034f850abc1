"""Writes the llguidance grammar that constrains a reply to valid tool calls or to a JSON schema.

`reply.py` writes the whole reply. `schemas.py` compiles one schema, through `schema_reader.py` and then
`schema_rules.py`, in the notation that `notation.py` describes. `combiner.py` joins its `allOf` and unions.
"""
