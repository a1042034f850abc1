"""Renders a pool to its Kubernetes objects. The same pool always gives the same objects, and no Secret."""

from functools import partial

from tercet_core.engines.registry import drivers_for, validate_workers
from tercet_core.resources.accelerator import Accelerators, find_accelerator
from tercet_core.resources.pool import InferencePool
from tercet_operator.kube import names
from tercet_operator.kube.kinds import CLAIM_TEMPLATE, DEPLOYMENT, STATEFUL_SET, Object
from tercet_operator.render.defaults import model_sizes
from tercet_operator.render.gateway import gateway_objects
from tercet_operator.render.host_network import refuse_unguarded_ports
from tercet_operator.render.pod_version import classes_for, pod_features, refuse_newer_fields
from tercet_operator.render.tools import tool_objects
from tercet_operator.render.workers import worker_objects
from tercet_operator.render.workloads import ImagePullConfig, Workload, surges


def render_pool(
    pool: InferencePool, accelerators: Accelerators, image: str, image_pull: ImagePullConfig | None = None
) -> list[Object]:
    """The objects in the order to apply them. `image` is used if the pool names none.

    A group whose replicas have several pods gets one StatefulSet, which stands for all of them.
    """
    accelerators = classes_for(pool, accelerators)
    validate_workers(pool, accelerators, model_sizes(pool))
    workload = partial(Workload, pool, pool.spec.image or image, image_pull or ImagePullConfig())
    refuse_newer_fields(pool)
    workers: list[Object] = []
    decode_surges = False
    for driver in drivers_for(pool, accelerators):
        if pod_features(pool).refuses_ignored_arguments:
            driver.refuse_ignored()
        refuse_unguarded_ports(driver)
        group = driver.group
        objects = worker_objects(workload(group.name, group.role, group.spec, group.path), driver)
        decode_surges |= group.role == "decode" and any(map(surges, objects))
        workers += objects
    gateway = workload("gateway", "gateway", pool.spec.gateway, ("spec", "gateway"))
    objects = gateway_objects(gateway, decode_surges=decode_surges) + workers
    if tools := pool.spec.tools:
        accelerator = find_accelerator(accelerators, tools.accelerator, ("spec", "tools"))
        objects += tool_objects(workload("tools", "tools", tools, ("spec", "tools")), tools, accelerator)
    # A cluster may lack the API of these, or refuse a selector. No pod must have been replaced by then.
    return sorted(objects, key=lambda obj: obj["kind"] != CLAIM_TEMPLATE.name)


def pod_specs(objects: list[Object]) -> dict[str, Object]:
    """Each workload's pod spec, out of what `render_pool` returned."""
    owners = (obj for obj in objects if obj["kind"] in (DEPLOYMENT.name, STATEFUL_SET.name))
    return {names.workload_of(obj): obj["spec"]["template"].get("spec", {}) for obj in owners}
