"""What the commands share: arguments, manifests, signals, tables, charts, SLOs and traces."""
