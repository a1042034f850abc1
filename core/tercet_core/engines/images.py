"""Checks that a group's image can run on its hardware, as far as a manifest shows.

Only a running worker knows what the operator's image contains. So a class that needs its vendor's image is
refused without one, but a class that needs PyTorch only gets a note.
"""

from collections.abc import Iterator

from tercet_core.engines.registry import enabled_drivers
from tercet_core.errors import FieldError, format_path
from tercet_core.resources.accelerator import PYTORCH_BACKENDS, AcceleratorClass, Accelerators
from tercet_core.resources.pool import InferencePool


def require_vendor_images(pool: InferencePool, accelerators: Accelerators) -> None:
    """`spec.image` does not count as a vendor's: the gateway runs it too, and each upgrade changes it."""
    for driver in enabled_drivers(pool, accelerators):
        group = driver.group
        if driver.accelerator.spec.scheduling.needs_vendor_image and not driver.named_image:
            raise FieldError(
                (*group.path, "accelerator"),
                f"{group.spec.accelerator} needs its vendor's image, and none is named",
                f"set {format_path(group.path)}.image, or scheduling.images.{group.engine} in the "
                "AcceleratorClass",
            )


def image_notes(pool: InferencePool, accelerators: Accelerators) -> Iterator[str]:
    """A line for each group that needs PyTorch and would get the operator's image."""
    for driver in enabled_drivers(pool, accelerators):
        if driver.builtin_backend in PYTORCH_BACKENDS and not (driver.named_image or pool.spec.image):
            group = driver.group
            yield (
                f"{group.name} on {group.spec.accelerator} needs PyTorch, which the default image lacks; "
                f"unless the operator's has it, {image_advice(group.name, driver.accelerator)}"
            )


def image_advice(role: str, accelerator: AcceleratorClass) -> str:
    """What to do about an image that lacks the class's back end."""
    if (backend := accelerator.spec.scheduling.backend) in PYTORCH_BACKENDS:
        return f"build deploy/Dockerfile with --target cuda, and name that image in spec.{role}.image"
    return f"name an image with the back end {backend} in spec.{role}.image"
