"""Autoscaling: `demand` and `policy` decide without I/O, and `loop` polls and scales."""
