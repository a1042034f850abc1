"""Code that runs in vLLM's own Python environment, into which this package is copied.

It may therefore import only the standard library, vLLM and vLLM's dependencies, and nothing else of Tercet.
"""
