"""`tercet conform`: tests any worker against docs/protocol.md, through gRPC alone.

suite.py                  connects, runs the rules for the worker's role, and prints the verdicts
rules/                    the rules
pages.py, worker.py       the calls and checks that rules share
session.py, peer.py       play the gateway, and the worker that serves pages
reference.py              computes the right answers
"""
