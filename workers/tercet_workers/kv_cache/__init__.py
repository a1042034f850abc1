"""Where KV pages are kept: hot (a back end's own memory), warm (host memory) and cold (disk).

Each model has a `Cache` over its hot pages. All of them share the `Store`, which is the other two tiers.
"""
