"""The source of the Grafana dashboards and the Prometheus alerts. `generate.py` writes them out."""
