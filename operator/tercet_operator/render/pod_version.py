"""Which revision of the pod templates a pool gets. Pure.

Upgrading the operator restarts no pool. So a change to the templates reaches an existing pool only when its
image is replaced, which restarts its pods anyway, and brings the code that the new templates rely on.

1. Containers share a process namespace, model files are writable, and mutual TLS needs `secretName`.
2. Containers are kept apart, model files are read-only, and mutual TLS is the default.
"""

from tercet_core.resources.pool import InferencePool

LATEST = 2


def pod_version(pool: InferencePool) -> int:
    """A status that has an image but no version is that of a pool with version 1."""
    recorded = pool.status.image
    keeps_its_image = recorded is not None and pool.spec.image in (None, recorded)
    return (pool.status.pod_version or 1) if keeps_its_image else LATEST
