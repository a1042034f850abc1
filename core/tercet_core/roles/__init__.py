"""From a pool's manifest to the settings of its gateways and tool workers. Model workers are in `engines`.

The operator and `tercet up` both call these functions, so a manifest means the same on a cluster and on one
machine. Only addresses and folders differ.
"""
