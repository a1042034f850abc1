"""Renders the ResourceClaimTemplate through which each pod of a group claims its devices.

A template's spec is immutable, so its name has the spec's digest. An edit then makes a new template, and the
new name rolls the pods.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable

from tercet_core.engines.driver import EngineDriver
from tercet_core.errors import FieldError
from tercet_operator.kube import names
from tercet_operator.kube.cache import CachedObject, digest
from tercet_operator.kube.kinds import CLAIM_TEMPLATE, Object, ObjectRef
from tercet_operator.render.workloads import REVISION_HISTORY, owned_object

DEVICES = "devices"
"""The name of the claim in a pod, and of the request in the claim."""
_MAX_DEVICES = 32


def claim_template(driver: EngineDriver) -> Object | None:
    """None unless the group's class names a DeviceClass."""
    pool, group, scheduling = driver.pool, driver.group, driver.accelerator.spec.scheduling
    if not scheduling.device_class_name:
        return None
    if group.spec.devices > _MAX_DEVICES:
        message = f"is {group.spec.devices}, and a ResourceClaim holds at most {_MAX_DEVICES}"
        raise FieldError((*group.path, "devices"), message, "lower it")
    wanted: Object = {
        "deviceClassName": scheduling.device_class_name,
        "allocationMode": "ExactCount",
        "count": group.spec.devices,
    }
    if scheduling.device_selectors:
        wanted["selectors"] = [{"cel": {"expression": it}} for it in scheduling.device_selectors]
    spec = {
        "metadata": {"labels": names.selector(pool.metadata.name, group.name)},
        "spec": {"devices": {"requests": [{"name": DEVICES, "exactly": wanted}]}},
    }
    name = f"{names.child_name(pool.metadata.name, group.name)}-{digest(spec)[:8]}"
    return owned_object(pool, group.name, CLAIM_TEMPLATE.api_version, CLAIM_TEMPLATE.name, name, spec=spec)


def add_claim(pod: Object, template: Object) -> None:
    pod["resourceClaims"] = [{"name": DEVICES, "resourceClaimTemplateName": template["metadata"]["name"]}]
    pod["containers"][0]["resources"]["claims"] = [{"name": DEVICES}]


def earlier_templates_to_keep(
    templates: Iterable[CachedObject], pods: Iterable[CachedObject], current: Collection[ObjectRef]
) -> set[ObjectRef]:
    """Those that a pod names, and each group's latest few.

    A rollout that is held or stuck still replaces the pods of an earlier spec, which need their template.
    """
    claims = (claim for pod in pods for claim in pod.body["spec"]["resourceClaims"])
    in_use = {claim.get("resourceClaimTemplateName") for claim in claims}
    by_group: defaultdict[str, list[ObjectRef]] = defaultdict(list)
    for it in sorted(templates, key=lambda it: (it.metadata.get("creationTimestamp", ""), it.ref.name)):
        if it.ref not in current:
            by_group[names.workload_of(it.body)].append(it.ref)
    return {
        ref
        for refs in by_group.values()
        for ref in refs
        if ref.name in in_use or ref in refs[-REVISION_HISTORY:]
    }
