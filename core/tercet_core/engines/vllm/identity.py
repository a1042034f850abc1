"""What a vLLM server tells gateways about itself.

vLLM has no handshake of ours, but it lists every name that it serves in `/v1/models`. So each server is given
one more name, which carries what a gateway must know before it routes there.
"""

from base64 import urlsafe_b64decode, urlsafe_b64encode
from contextlib import suppress
from typing import Self

from tercet_core.errors import ManifestError
from tercet_core.settings.process import Settings, Task

_PREFIX = "tercet:"


class VllmIdentity(Settings):
    """The facts about a vLLM server that a gateway needs, encoded in one of its model names."""

    name: str
    """The model's name for clients."""
    source: str
    revision: str | None = None
    task: Task = "generate"
    pairing: str = ""
    """A digest of the settings that a handoff needs equal. Only servers with equal digests pair."""
    any_version: bool = False
    """The manifest has opted out of the pair's checks, so vLLM's own version need not be equal."""
    warm_tokens: int = 0
    """An estimate of how many tokens its warm tier holds."""
    images: bool = False
    """Its model takes images, and it has the routes that carry them."""
    adapter: str = ""
    """The source and revision of the LoRA adapter that has this name. Empty for the model itself."""

    def to_name(self) -> str:
        return _PREFIX + urlsafe_b64encode(self.to_json().encode()).decode()

    @classmethod
    def from_name(cls, name: str) -> Self | None:
        if name.startswith(_PREFIX):
            with suppress(ValueError, ManifestError):
                return cls.from_json(urlsafe_b64decode(name.removeprefix(_PREFIX)))
        return None
