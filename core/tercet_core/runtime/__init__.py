"""What every Tercet process needs at run time: logs, tracing, metrics, credentials and host limits."""
