"""The fields that every role has."""

from typing import Any

from pydantic import Field

from tercet_core.resources.base import AnyFields, Image, Section, ValidationRule
from tercet_core.resources.pod import ResourceRequirements
from tercet_core.resources.quantity import to_bytes
from tercet_core.resources.scaling import MAX_REPLICAS

REPLICAS_OR_AUTOSCALE = ValidationRule(
    "give replicas or autoscale, not both",
    "!has(self.replicas) || !has(self.autoscale)",
    lambda role: role.replicas is None or role.autoscale is None,
)


class RoleSpec(Section):
    """The pods of one role: their number, image, resources and template."""

    replicas: int | None = Field(None, ge=1, le=MAX_REPLICAS)
    """How many replicas to run. Unset: 1 at first, and you may scale the role yourself."""
    image: Image | None = None
    """The container image. Unset: for prefill and decode, their class's if it names one; else the pool's."""
    resources: ResourceRequirements | None = None
    """The container's requests and limits. Without memory, the operator computes a request."""
    pod_template: AnyFields | None = None
    """Any part of a pod template (`metadata`, `spec`), merged over the operator's and the pool's."""

    @property
    def initial_replicas(self) -> int:
        return 1 if self.replicas is None else self.replicas

    @property
    def memory_limit(self) -> int | None:
        """`resources.limits.memory` in bytes. None if it is unset, or in thousandths of a byte."""
        limit = str(self.resources.limits.get("memory", "")) if self.resources else ""
        return to_bytes(limit) if limit and not limit.endswith("m") else None

    def container_patch(self, role: str) -> dict[str, Any]:
        """What `podTemplate` sets on the role's own container. It is validated later, when it is merged."""
        match self.pod_template:
            case {"spec": {"containers": list(containers)}}:
                return next((it for it in containers if isinstance(it, dict) and it.get("name") == role), {})
        return {}
