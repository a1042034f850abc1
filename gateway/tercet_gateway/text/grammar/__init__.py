"""Writes the llguidance grammar that constrains a reply to valid tool calls or to a JSON schema.

reply.py             the whole reply: reasoning, then an answer or tool calls
schemas.py           compiles one JSON schema, through the next four
schema_dialects.py   rewrites nonstandard keywords
schema_reader.py     reads the schema into a graph
schema_rules.py      writes Lark rules for the graph
object_rules.py      writes an object whose keys may come in any order
lark_pattern.py      turns a client's Lark grammar into a regular expression
lark.py              pieces of Lark syntax
"""
