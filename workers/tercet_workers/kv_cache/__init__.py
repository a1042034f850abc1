"""The three tiers of KV pages: hot (a back end's memory), warm (host memory) and cold (disk).

Each model's `KVCacheManager` owns its hot pages. All models share the `OffloadStore`, which is the other two
tiers. A model's `TieredCache` reads from all three, and offloads.
"""
