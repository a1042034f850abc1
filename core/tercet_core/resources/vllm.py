"""What a pool tells vLLM beyond the fields that both engines share."""

from typing import Annotated, Any

from pydantic import Field

from tercet_core.resources.base import Image, Namespace, Section, StringFormat

_Argument = Annotated[str, StringFormat(r"[^\x00]*", 16_384, "remove the NUL character")]
_AnyKeys = Annotated[dict[str, Any], Field(json_schema_extra={"x-kubernetes-preserve-unknown-fields": True})]


class VllmOptions(Section):
    args: Annotated[list[_Argument], Field(max_length=256)] = Field(default_factory=list)
    """More arguments for `vllm serve`, one an item. A role's come after the pool's, and so win."""
    block_size: int | None = Field(None, ge=1, le=65_536)
    """Tokens in a KV block. Decode's must be a multiple of prefill's. Unset: the pool's, or else vLLM's."""
    transfer: _AnyKeys | None = None
    """Keys of vLLM's `--kv-transfer-config`. A role's are merged over the pool's, and those over Tercet's."""


class VllmSpec(VllmOptions):
    image: Image | None = None
    """vLLM's image, for worker roles that name no other. Unset: the AcceleratorClass's."""
    check_pair: bool = True
    """Whether to refuse a prefill and a decode role that vLLM could not hand KV between."""
    metrics_namespaces: Annotated[list[Namespace], Field(max_length=32)] | None = None
    """Namespaces whose pods may reach the port with vLLM's metrics. Unset: `monitoring`."""
