"""What a row is given: the model, the peers that were supplied, and where to write."""

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TypeVar, cast

from tercet_core.models.engine_shape import read_shape
from tercet_core.models.sizing import ModelSize

T = TypeVar("T")

PEERS = {
    "llama": "the bin folder of a native build of llama.cpp",
    "gguf": "a folder with MODEL-bf16.gguf and MODEL-q8_0.gguf",
    "vllm": "the vllm program of a build for the CPU",
    "router": "the sglang-router program, or the Python of an environment that has it",
    "trace": "AzureLLMInferenceTrace_conv.csv",
    "mooncake": "Mooncake's conversation_trace.jsonl",
}
"""Each is a flag, and in capitals a variable of `make bench`."""


class MissingPeerError(Exception):
    """Something that a row needs was not supplied. The message says how to supply it."""


class RowError(Exception):
    """A measurement that must not be reported: a server failed, or the sides did different work."""


@dataclass
class BenchRun:
    """The model, the peers and the options that every row is given."""

    source: str
    """The model's hub id or folder."""
    folder: Path
    """Its files, weights included."""
    out: Path
    peers: dict[str, Path] = field(default_factory=dict)
    asked_rounds: int | None = None
    quick: bool = False
    """Show that the row works, with as little load as will do. The figures mean little."""
    vllm_args: str = ""
    skipped: list[str] = field(default_factory=list)
    """What `has` found missing during this row."""
    stack: ExitStack = field(default_factory=ExitStack)
    """Closed when the model's last row ends."""
    _kept: dict[str, Any] = field(default_factory=dict)

    @property
    def model(self) -> str:
        return Path(self.source).name

    @cached_property
    def size(self) -> ModelSize:
        return ModelSize.of(read_shape(self.folder))

    @property
    def cores(self) -> list[int]:
        """The CPUs that every server and the load share."""
        return sorted(os.sched_getaffinity(0))

    def rounds(self, usual: int) -> int:
        return self.asked_rounds or (1 if self.quick else usual)

    @contextmanager
    def state_folder(self) -> Iterator[Path]:
        """Beside the results, since the system's temporary folder may be in memory."""
        self.out.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=self.out) as folder:
            yield Path(folder)

    def peer(self, name: str) -> Path:
        """One of `PEERS`. Raises `MissingPeerError`."""
        if name not in self.peers:
            raise MissingPeerError(f"give {name.upper()}= or --{name}: {PEERS[name]}")
        return self.peers[name]

    def llama(self, program: str) -> Path:
        """Such as `llama-bench`. Raises `MissingPeerError`."""
        return _present(self.peer("llama") / program, f"build llama.cpp's target {program}")

    def gguf(self, weights: str = "bf16") -> Path:
        """The model as `bf16` or `q8_0`. Raises `MissingPeerError`."""
        advice = f"make it with llama.cpp's convert_hf_to_gguf.py --outtype {weights}"
        return _present(self.peer("gguf") / f"{self.model}-{weights}.gguf", advice)

    def has(self, *needs: Callable[[], object] | str) -> bool:
        """Whether these peers were supplied. Takes names of `PEERS`, or calls such as `self.gguf`."""
        before = len(self.skipped)
        for need in needs:
            try:
                self.peer(need) if isinstance(need, str) else need()
            except MissingPeerError as missing:
                self.skipped.append(str(missing))
        return len(self.skipped) == before

    def has_llama(self, program: str = "llama-server", weights: str = "bf16") -> bool:
        return self.has(lambda: self.llama(program), lambda: self.gguf(weights))

    def keep(self, key: str, start: Callable[[], AbstractContextManager[T]]) -> T:
        """Starts something once for all of this model's rows. If that fails, it is not tried again."""
        if key not in self._kept:
            try:
                self._kept[key] = self.stack.enter_context(start())
            except RowError as failure:
                self._kept[key] = failure
        if isinstance(self._kept[key], RowError):
            raise self._kept[key]
        return cast(T, self._kept[key])


def _present(path: Path, advice: str) -> Path:
    if not path.is_file():
        raise MissingPeerError(f"there is no {path}; {advice}")
    return path
