"""Autoscaling: `poll` asks pods, `demand` and `policy` decide without I/O, and `loop` acts."""
