"""The model in plain f32 numpy, with which a worker's pages and answers are compared.

It shares no arithmetic with any back end, and is written to be read: a vendor can take it as the definition.
"""
