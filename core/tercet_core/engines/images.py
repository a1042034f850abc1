"""Whether a role's image can run its hardware, as far as a manifest shows.

Only a running worker knows what the operator's image holds. So a class that needs its vendor's image is
refused without one, but a class that needs PyTorch only gets advice.
"""

from collections.abc import Iterator, Mapping

from tercet_core.errors import ManifestError
from tercet_core.resources.accelerator import AcceleratorClass
from tercet_core.resources.pool import InferencePool
from tercet_core.roles.gateway import PYTORCH_BACKENDS, active_roles
from tercet_core.settings.process import WorkerRole


def require_vendor_images(pool: InferencePool, accelerators: Mapping[str, AcceleratorClass]) -> None:
    """`spec.image` does not count: it is the gateway's too, and changes with each upgrade."""
    roles = active_roles(pool, accelerators)
    if pool.spec.vllm and pool.spec.vllm.image and len({it.metadata.name for _, it in roles}) == 1:
        return  # It was chosen for the one kind of hardware that the pool has.
    for role, accelerator in roles:
        if accelerator.spec.scheduling.needs_vendor_image and not _has_own_image(pool, role, accelerator):
            raise ManifestError(
                f"spec.{role}.accelerator: {accelerator.metadata.name} needs its vendor's image, and none is "
                f"named; set spec.{role}.image, or scheduling.images.{pool.spec.engine} in the "
                "AcceleratorClass"
            )


def image_notes(pool: InferencePool, accelerators: Mapping[str, AcceleratorClass]) -> Iterator[str]:
    """A line for each role that is left to the operator's image, and that the default one cannot run."""
    if pool.spec.engine != "tercet" or pool.spec.image:
        return
    for role, accelerator in active_roles(pool, accelerators):
        if _needs_pytorch(accelerator) and not _has_own_image(pool, role, accelerator):
            yield (
                f"{role} on {accelerator.metadata.name} needs PyTorch, which the default image lacks; "
                f"unless the operator's has it, {image_advice(role, accelerator)}"
            )


def image_advice(role: str, accelerator: AcceleratorClass) -> str:
    """What to do about an image that lacks the class's back end."""
    if _needs_pytorch(accelerator):
        return f"build deploy/Dockerfile with --target cuda, and name that image in spec.{role}.image"
    return f"name an image with the back end {accelerator.spec.scheduling.backend} in spec.{role}.image"


def _needs_pytorch(accelerator: AcceleratorClass) -> bool:
    return accelerator.spec.scheduling.backend in PYTORCH_BACKENDS


def _has_own_image(pool: InferencePool, role: WorkerRole, accelerator: AcceleratorClass) -> bool:
    spec = pool.spec.workers(role)
    of_class = getattr(accelerator.spec.scheduling.images, pool.spec.engine)
    return bool(spec.container_patch(role).get("image") or spec.image or of_class)
