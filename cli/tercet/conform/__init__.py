"""`tercet conform`: tests any worker against docs/protocol.md, through gRPC alone. `suite.py` runs it."""
