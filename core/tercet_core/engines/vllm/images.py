"""Whether a pool's vLLM servers take images, if its model has a vision part.

Servers that cannot are still good for text, so nothing here refuses a manifest.
"""

from collections.abc import Sequence
from typing import Any

from tercet_core.engines.vllm.config import VllmConfig
from tercet_core.engines.vllm.rules import version_of

IMAGE_ARGS = ("--enable-scale-out", "--allowed-media-domains=none.invalid")
"""The routes that take token ids with images. Gateways send no URL, but others may reach `/tokenize`."""
_SINCE = (0, 32)


def why_text_only(configs: Sequence[VllmConfig]) -> str:
    """Empty if they take images. `configs` are those of all groups that run, since a handoff needs both."""
    for config in configs:
        if (version_of(config.image) or _SINCE) < _SINCE:
            return f"{config.group.name}'s vLLM is older than {'.'.join(map(str, _SINCE))}"
        match config.options:
            case {"--language-model-only": True} | {"--limit-mm-per-prompt": {"image": 0 | {"count": 0}}}:
                return f"{config.group.name}'s arguments turn them off"
    first, *others = map(image_options, configs)
    differing = [name for name in first if any(other[name] != first[name] for other in others)]
    return f"prefill and decode differ in {' and '.join(differing)}" if differing else ""


def image_options(config: VllmConfig) -> dict[str, Any]:
    """The arguments that change an image's tokens."""
    return {name: config.options.get(name) for name in ("--mm-processor-kwargs", "--media-io-kwargs")}
