"""The Kubernetes types that Tercet's resources embed. They are declared so that typos are caught early."""

from typing import Annotated, Literal

from pydantic import Field, model_validator

from tercet_core.resources.base import Map, Namespace, ObjectName, Section, StringFormat, ValidationRule
from tercet_core.resources.quantity import Quantity
from tercet_core.settings.process import SETTINGS_VARIABLE

RESERVED_VARIABLES = (SETTINGS_VARIABLE, "HF_HOME")
_UNUSED_METADATA = (
    "creationTimestamp",
    "deletionGracePeriodSeconds",
    "deletionTimestamp",
    "finalizers",
    "generateName",
    "managedFields",
    "ownerReferences",
    "resourceVersion",
    "selfLink",
)
_SOURCES = ("secretKeyRef", "configMapKeyRef", "fieldRef", "resourceFieldRef")

EntryName = Annotated[str, StringFormat("[-._a-zA-Z0-9]+", 253, "use letters, digits, '-', '_' and '.'")]
VariableName = Annotated[str, StringFormat("[-._a-zA-Z][-._a-zA-Z0-9]*", 253, "write it like HF_HUB_OFFLINE")]


class ObjectMeta(Section):
    """The part of an object's `metadata` that Tercet reads."""

    name: ObjectName
    namespace: Namespace | None = None
    labels: Map[str] = Field(default_factory=dict)
    annotations: Map[str] = Field(default_factory=dict)
    uid: str | None = None
    generation: int | None = None

    @model_validator(mode="before")
    @classmethod
    def _drop_unused(cls, value: object) -> object:
        if not isinstance(value, dict):
            return value
        return {key: item for key, item in value.items() if key not in _UNUSED_METADATA}


class KeyRef(Section):
    """Selects an entry of a Secret or a ConfigMap."""

    name: ObjectName
    """The object's name, in the pool's namespace."""
    key: EntryName
    """The entry to read."""
    optional: bool | None = None
    """Start even if the object or the entry is missing."""


class FieldRef(Section):
    """Selects a field of the pod."""

    field_path: str
    """The field, such as `status.podIP`."""
    api_version: str | None = None
    """The version that `fieldPath` is written for."""


class ResourceFieldRef(Section):
    """Selects a request or a limit of a container."""

    resource: str
    """The request or limit, such as `limits.cpu`."""
    container_name: str | None = None
    """The container whose resource is read."""
    divisor: Quantity | None = None
    """The unit to give the value in."""


class EnvVarSource(Section):
    """The source of an environment variable's value."""

    secret_key_ref: KeyRef | None = None
    """An entry of a Secret."""
    config_map_key_ref: KeyRef | None = None
    """An entry of a ConfigMap."""
    field_ref: FieldRef | None = None
    """A field of the pod."""
    resource_field_ref: ResourceFieldRef | None = None
    """A request or limit of the container."""

    rules = (
        ValidationRule(
            f"set exactly one of {', '.join(_SOURCES)}",
            " + ".join(f"(has(self.{source}) ? 1 : 0)" for source in _SOURCES) + " == 1",
            lambda source: len(source.to_dict()) == 1,
        ),
    )


class EnvVar(Section):
    """An environment variable."""

    name: VariableName
    """The variable's name. `TERCET_SETTINGS` and `HF_HOME` are reserved."""
    value: Annotated[str, StringFormat(r"[^\x00]*", 32_768, "remove the NUL character")] | None = None
    """Its value. `$(NAME)` stands for an earlier variable, and `$$` for `$`."""
    value_from: EnvVarSource | None = None
    """Where the value comes from. `tercet up` takes such a variable from your own environment."""

    rules = (
        ValidationRule(
            "set value or valueFrom, not both",
            "!has(self.value) || !has(self.valueFrom)",
            lambda variable: variable.value is None or variable.value_from is None,
        ),
        ValidationRule(
            f"Tercet sets {' and '.join(RESERVED_VARIABLES)} itself; remove this variable",
            f"!(self.name in {list(RESERVED_VARIABLES)})",
            lambda variable: variable.name not in RESERVED_VARIABLES,
        ),
    )


class ResourceRequirements(Section):
    """A container's requests and limits."""

    requests: Map[Quantity] = Field(default_factory=dict)
    """What the scheduler reserves, by resource name."""
    limits: Map[Quantity] = Field(default_factory=dict)
    """The most that the container may use, by resource name."""


class Toleration(Section):
    """A toleration of a node's taint."""

    key: str | None = None
    """The taint's key. Unset, with `Exists`: every taint."""
    operator: Literal["Equal", "Exists"] | None = None
    """Whether the taint's value must equal `value`. Unset: it must."""
    value: str | None = None
    """The taint's value."""
    effect: Literal["NoSchedule", "PreferNoSchedule", "NoExecute"] | None = None
    """The taint's effect. Unset: any."""
    toleration_seconds: int | None = None
    """How long a pod may stay on a node after it gets a `NoExecute` taint."""
