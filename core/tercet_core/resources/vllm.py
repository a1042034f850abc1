"""The manifest's `vllm` sections. `engines/vllm` reads them."""

from typing import Annotated

from pydantic import Field

from tercet_core.resources.base import AnyFields, Image, Namespace, Section, StringFormat

_Argument = Annotated[str, StringFormat(r"[^\x00]*", 16_384, "remove the NUL character")]


class VllmOptions(Section):
    """The vLLM settings that a pool or one of its roles can give."""

    args: Annotated[list[_Argument], Field(max_length=256)] = Field(default_factory=list)
    """Extra arguments for `vllm serve`, one per item. A role's follow the pool's and override them."""
    block_size: int | None = Field(None, ge=1, le=65_536)
    """Tokens in a KV block. Decode's must be a multiple of prefill's. Unset: the pool's, or else vLLM's."""
    transfer: AnyFields | None = None
    """Keys of vLLM's `--kv-transfer-config`. A role's override the pool's, which override Tercet's."""


class VllmSpec(VllmOptions):
    """The vLLM settings of a whole pool."""

    image: Image | None = None
    """vLLM's image, for worker roles that name no other. Unset: the AcceleratorClass's."""
    check_pair: bool = True
    """Whether to refuse prefill and decode settings between which vLLM cannot transfer KV."""
    metrics_namespaces: Annotated[list[Namespace], Field(max_length=32)] | None = None
    """Namespaces whose pods may reach vLLM's metrics port. Unset: `monitoring`."""
