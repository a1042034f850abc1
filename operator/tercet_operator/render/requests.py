"""Estimates the CPU, memory and disk that a worker on devices needs from its node.

Under contention a node shares its CPUs in proportion to requests, and evicts first the pods that use more
memory or disk than they requested. Either leaves the devices idle. The figures are estimates, which leave a
pod with one device room on a node of 4 CPUs and 16 GiB.
"""

from typing import NamedTuple

from tercet_core.engines.driver import EngineDriver
from tercet_core.models.sizing import MIB
from tercet_operator.render.pod_version import pod_features

_GIB = 1024 * MIB


class HostNeeds(NamedTuple):
    """What a pod needs because it drives devices. The defaults are those of a worker on CPUs."""

    cpus: int = 0
    memory_bytes: int = 0
    """Beside its driver's `host_memory`, which is the least that it can run in."""
    cache_bytes: int = 0
    """Compiled kernels and graphs, in /tmp."""


def host_needs(driver: EngineDriver) -> HostNeeds:
    """Tercet does not know what a vendor's back end needs."""
    devices = driver.group.spec.devices
    if not (driver.accelerator.spec.scheduling.vendor and pod_features(driver.pool).requests_host_needs):
        return HostNeeds()
    if driver.http_server:
        # A device has a process that polls it, and with data parallelism a scheduler that polls too. Each
        # such process has its own libraries, compiler and buffers for loading, and its part of /dev/shm.
        return HostNeeds(2 * devices + 1, (4 + 6 * devices) * _GIB, (2 + devices) * _GIB)
    if driver.builtin_backend == "torch-cuda":  # One thread launches kernels, and one serves calls and KV.
        return HostNeeds(cpus=2, cache_bytes=_GIB)
    return HostNeeds()
