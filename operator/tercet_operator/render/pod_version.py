"""Which version of the pod templates a pool gets, and what each version has.

Upgrading the operator restarts no pool. So a change to the templates reaches an existing pool only when its
image is replaced, which restarts its pods anyway and brings the code that the new templates rely on. To
change the templates, add a feature below and turn it on in a new version.
"""

from dataclasses import dataclass, replace

from tercet_core.engines.group import worker_groups
from tercet_core.engines.registry import DRIVERS
from tercet_core.errors import FieldError, FieldPath
from tercet_core.resources.accelerator import Accelerators
from tercet_core.resources.pool import InferencePool
from tercet_core.settings.sources import scheme_of


@dataclass(frozen=True)
class PodFeatures:
    """The differences between versions of the pod templates. The defaults are version 1."""

    default_tls: bool = False
    """Mutual TLS needs no `secretName`, and works through the TLS proxy too."""
    multiple_transports: bool = False
    """Gateways can use several transports at once, so a pool can change its transport in steps."""
    read_only_models: bool = False
    """Only the fetch Job writes to the model cache, and the kubelet leaves the ownership of claims alone."""
    optional_keys: bool = False
    """The API keys' volume is optional. A kubelet empties only an optional one when its Secret is deleted."""
    runs_as_pid_1: bool = False
    """The image handles signals as process 1, so containers need not share a process namespace."""
    isolates_tenants: bool = False
    """Tool workers give each tenant its own MCP process or session."""
    refuses_ignored_arguments: bool = False
    """An engine's argument that has no effect is an error. Removing one restarts pods, so it waits too."""
    serves_beside_chat: bool = False
    """The image knows `adapters`, `task: embed`, `gateway.cors` and URLs as sources."""
    launches_servers: bool = False
    """The image has the plugins that start a third-party server, and that join a replica's pods."""
    fetches_for_servers: bool = False
    """An init container gives a third-party server its model as a folder, and the server stays offline."""
    knows_claimed_gpus: bool = False
    """A class with a GPU back end counts as one of GPUs, even if only `podTemplate` claims them."""
    requests_host_needs: bool = False
    """Workers request the CPU, memory and disk that their devices and downloads need."""
    spreads_gateways: bool = False
    """Gateways prefer different nodes and zones."""
    guards_host_network: bool = False
    """With `hostNetwork`, pods keep the cluster's DNS, and a third-party server opens no route unasked."""


_VERSIONS = {
    1: PodFeatures(),
    2: PodFeatures(
        default_tls=True,
        multiple_transports=True,
        read_only_models=True,
        optional_keys=True,
        runs_as_pid_1=True,
        isolates_tenants=True,
    ),
}
_VERSIONS[3] = replace(
    _VERSIONS[2],
    refuses_ignored_arguments=True,
    serves_beside_chat=True,
    launches_servers=True,
    fetches_for_servers=True,
    knows_claimed_gpus=True,
    requests_host_needs=True,
    spreads_gateways=True,
    guards_host_network=True,
)
LATEST = max(_VERSIONS)


def pod_version(pool: InferencePool) -> int:
    """A status with an image but no version was written by a release that had only version 1."""
    recorded = pool.status.image
    keeps_its_image = recorded is not None and pool.spec.image in (None, recorded)
    return (pool.status.pod_version or 1) if keeps_its_image else LATEST


def pod_features(pool: InferencePool) -> PodFeatures:
    return features_of_version(pod_version(pool))


def features_of_version(version: int | None) -> PodFeatures:
    """A version that a newer operator recorded counts as the latest."""
    return _VERSIONS.get(version or 1, _VERSIONS[LATEST])


def classes_for(pool: InferencePool, accelerators: Accelerators) -> Accelerators:
    """The classes as the pool's version reads them. A third-party server runs no back end of a class."""
    if pod_features(pool).knows_claimed_gpus or not DRIVERS[pool.spec.engine].http_server:
        return accelerators
    classes = dict(accelerators)
    for name, it in accelerators.items():
        if it.spec.scheduling.vendor and not it.spec.scheduling.device_name:
            scheduling = it.spec.scheduling.model_copy(update={"backend": "fused"})
            classes[name] = it.model_copy(
                update={"spec": it.spec.model_copy(update={"scheduling": scheduling})}
            )
    return classes


def refuse_newer_fields(pool: InferencePool) -> None:
    """Raises a FieldError for a field that the image which the pool keeps is too old for."""
    spec = pool.spec
    used: dict[FieldPath, object] = {
        ("spec", "models", 0, "adapters"): spec.adapters(),
        ("spec", "models", 0, "task"): spec.embeds,
        **{("spec", "models", index, "source"): scheme_of(it.source) for index, it in enumerate(spec.models)},
        ("spec", "gateway", "cors"): spec.gateway.cors.origins,
        ("spec", "gateway", "service", "ipFamilyPolicy"): spec.gateway.service.is_dual_stack,
        ("spec", "gateway", "service", "ipFamilies"): "IPv6" in (spec.gateway.service.ip_families or ()),
        **{(*group.path, "nodes"): group.spec.nodes > 1 for group in worker_groups(spec)},
    }
    for path, value in used.items():
        if value and not pod_features(pool).serves_beside_chat:
            message = f"this pool keeps the image {pool.status.image}, which is too old for it"
            raise FieldError(path, message, "set spec.image to the operator's release")
