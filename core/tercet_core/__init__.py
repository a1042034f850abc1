"""What the operator, the gateway and the workers share: manifests, engines, models, settings, runtime."""
