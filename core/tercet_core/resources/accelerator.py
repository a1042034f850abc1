"""AcceleratorClass: a kind of hardware, as data. The built-in classes are the files in `accelerators/`."""

from collections.abc import Mapping
from functools import cache
from importlib.resources import files
from types import MappingProxyType
from typing import Annotated, Final, Literal

import yaml
from pydantic import Field

from tercet_core.errors import FieldError, FieldPath
from tercet_core.resources.base import (
    Image,
    Map,
    ObjectName,
    ResourceName,
    Section,
    StringFormat,
    ValidationRule,
)
from tercet_core.resources.capabilities import DeviceCapabilities
from tercet_core.resources.pod import ObjectMeta, Toleration

ACCELERATOR_KIND: Final = "AcceleratorClass"
ACCELERATOR_PLURAL: Final = "acceleratorclasses"
NVIDIA: Final = "nvidia.com"
PYTORCH_BACKENDS = ("torch", "torch-cuda")

CelExpression = Annotated[str, Field(min_length=1, max_length=10 * 1024)]


class EngineImages(Section):
    """An AcceleratorClass's worker image for each engine."""

    tercet: Image | None = None
    """For `engine: tercet`. Unset: the operator's image."""
    vllm: Image | None = None
    """For `engine: vllm`."""


class AcceleratorScheduling(Section):
    """How to schedule workers onto a kind of hardware, and what runs there."""

    resource_name: ResourceName | None = None
    """The extended resource for one device, such as `nvidia.com/gpu`."""
    device_class_name: ObjectName | None = None
    """A DeviceClass to claim devices of, such as `gpu.nvidia.com`, in place of `resourceName`."""
    device_selectors: Annotated[list[CelExpression], Field(max_length=32)] = Field(default_factory=list)
    """CEL expressions that each claimed device must satisfy, beside its DeviceClass's own."""
    node_selector: Map[str] = Field(default_factory=dict)
    """Labels that a node must have."""
    tolerations: list[Toleration] = Field(default_factory=list)
    """Taints that the workers tolerate."""
    backend: Annotated[str, StringFormat("[a-z][-a-z0-9_]*", 63, "write it like fused")] = "fused"
    """The back end that runs the model on this hardware. The workers' image must have it."""
    images: EngineImages = EngineImages()
    """The workers' image for each engine."""
    needs_vendor_image: bool = False
    """Whether it needs the vendor's image. If `images` has none, each role must name its own."""

    rules = (
        ValidationRule(
            "give resourceName or deviceClassName, not both",
            "!has(self.resourceName) || !has(self.deviceClassName)",
            lambda it: None in (it.resource_name, it.device_class_name),
        ),
        ValidationRule(
            "deviceSelectors need deviceClassName",
            "has(self.deviceClassName) || !has(self.deviceSelectors) || size(self.deviceSelectors) == 0",
            lambda it: it.device_class_name is not None or not it.device_selectors,
        ),
    )

    @property
    def vendor(self) -> str | None:
        """The domain of the devices' maker, such as `nvidia.com`. None if the class is one of CPUs.

        A class with a GPU back end need not name its devices, since a `podTemplate` can claim them.
        """
        if self.resource_name:
            return self.resource_name.partition("/")[0]
        if self.backend == "torch-cuda":
            return NVIDIA
        return self.device_class_name and ".".join(self.device_class_name.split(".")[-2:])

    @property
    def device_name(self) -> str | None:
        """The extended resource or DeviceClass of which the operator asks for `devices`, if any."""
        return self.resource_name or self.device_class_name


class AcceleratorSpec(Section):
    """The `spec` of an AcceleratorClass."""

    scheduling: AcceleratorScheduling = AcceleratorScheduling()
    """How to schedule workers onto this hardware."""
    capabilities: DeviceCapabilities = DeviceCapabilities()
    """What one device can do. It has no effect on pods."""


class AcceleratorClass(Section):
    """A kind of hardware that workers can run on. It overrides a built-in class of the same name."""

    api_version: Literal["tercet.dev/v1alpha1"] = "tercet.dev/v1alpha1"
    kind: Literal["AcceleratorClass"] = ACCELERATOR_KIND
    metadata: ObjectMeta
    spec: AcceleratorSpec = AcceleratorSpec()
    """The hardware."""


Accelerators = Mapping[str, AcceleratorClass]
"""The known classes, by name."""


@cache
def builtin_accelerators() -> Accelerators:
    paths = sorted(files(__package__).joinpath("accelerators").iterdir(), key=str)
    classes = [AcceleratorClass.model_validate(yaml.safe_load(path.read_bytes())) for path in paths]
    return MappingProxyType({accelerator.metadata.name: accelerator for accelerator in classes})


def find_accelerator(accelerators: Accelerators, name: str, path: FieldPath) -> AcceleratorClass:
    """The class that a role names. `path` is the role's section of the manifest, for the error."""
    if name not in accelerators:
        raise FieldError(
            (*path, "accelerator"),
            f"there is no AcceleratorClass {name!r}",
            f"define it, or use {', '.join(sorted(accelerators))}",
        )
    return accelerators[name]
