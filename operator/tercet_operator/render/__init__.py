"""From a pool to its Kubernetes objects. Pure: the same pool always gives the same objects, and no secret."""

from collections.abc import Mapping

from tercet_core.engines.legacy import check_pair
from tercet_core.resources.accelerator import AcceleratorClass
from tercet_core.resources.pool import InferencePool
from tercet_operator.kube.names import ROLE_LABEL, Role
from tercet_operator.render.gateway import gateway_objects
from tercet_operator.render.objects import Object, surges
from tercet_operator.render.pods import Pulling
from tercet_operator.render.tools import tool_objects
from tercet_operator.render.workers import worker_objects

__all__ = ["Object", "Pulling", "pod_specs", "render_pool"]


def render_pool(
    pool: InferencePool,
    accelerators: Mapping[str, AcceleratorClass],
    image: str,
    pulling: Pulling | None = None,
) -> list[Object]:
    """The objects in the order to apply them. `image` serves if the pool names none."""
    image = pool.spec.image or image
    pulling = pulling or Pulling()
    if pool.spec.engine == "vllm":
        check_pair(pool, accelerators)

    prefill = worker_objects(pool, "prefill", accelerators, image, pulling)
    decode = worker_objects(pool, "decode", accelerators, image, pulling)
    gateway = gateway_objects(pool, image, pulling, gaps=not any(map(surges, decode)))
    return gateway + prefill + decode + tool_objects(pool, accelerators, image, pulling)


def pod_specs(objects: list[Object]) -> dict[Role, Object]:
    """Each role's, out of what `render_pool` returned."""
    return {
        obj["metadata"]["labels"][ROLE_LABEL]: obj["spec"]["template"].get("spec", {})
        for obj in objects
        if obj["kind"] == "Deployment"
    }
