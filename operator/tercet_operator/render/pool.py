"""Renders a pool to its Kubernetes objects. The same pool always gives the same objects, and no Secret."""

from tercet_core.engines.registry import drivers_for, validate_workers
from tercet_core.resources.pool import InferencePool
from tercet_operator.kube import names
from tercet_operator.kube.kinds import Object
from tercet_operator.render.defaults import model_sizes
from tercet_operator.render.gateway import gateway_objects
from tercet_operator.render.pods import ImagePullConfig
from tercet_operator.render.tools import tool_objects
from tercet_operator.render.workers import worker_objects
from tercet_operator.render.workloads import Accelerators, surges


def render_pool(
    pool: InferencePool, accelerators: Accelerators, image: str, image_pull: ImagePullConfig | None = None
) -> list[Object]:
    """The objects in the order to apply them. `image` is used if the pool names none."""
    image, image_pull = pool.spec.image or image, image_pull or ImagePullConfig()
    validate_workers(pool, accelerators, model_sizes(pool))
    workers: list[Object] = []
    decode_surges = False
    for driver in drivers_for(pool, accelerators):
        objects = worker_objects(driver, image, image_pull)
        decode_surges |= driver.group.role == "decode" and any(map(surges, objects))
        workers += objects
    gateway = gateway_objects(pool, image, image_pull, decode_surges=decode_surges)
    return gateway + workers + tool_objects(pool, accelerators, image, image_pull)


def pod_specs(objects: list[Object]) -> dict[str, Object]:
    """Each workload's pod spec, out of what `render_pool` returned."""
    deployments = (obj for obj in objects if obj["kind"] == "Deployment")
    return {names.workload_of(obj): obj["spec"]["template"].get("spec", {}) for obj in deployments}
