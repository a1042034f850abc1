"""What the commands share: arguments, manifests, signals, tables, charts and traces."""
