"""The interface between a worker and the code that runs a model on some hardware.

A back end holds weights and a fixed number of KV pages, numbered from 0. It knows nothing of requests: the
scheduler decides what each page holds, and every row brings all that is needed to run it. So a rejected
draft is undone by sending a shorter row, and a sequence can move between workers.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, Protocol, runtime_checkable

from tercet_core.runtime.metrics.worker import Fault
from tercet_core.shape import ModelShape
from tercet_proto.kv_spec import NumberFormat as NumberFormat


@dataclass(frozen=True, slots=True)
class Sampling:
    """Sampling parameters, applied as: bias, penalties, mask, temperature, top_k, top_p, min_p, the draw."""

    temperature: float = 0.0
    """0 is greedy; of equal scores the lowest token id wins."""
    top_p: float = 1.0
    top_k: int = 0
    """0: no limit."""
    min_p: float = 0.0
    seed: int = 0
    choice: int = 0
    """The draw depends only on the seed (64 bits), the choice and the position of the new token."""
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    """Both are subtracted, and count output tokens only."""
    repetition_penalty: float = 1.0
    """Divides positive scores and multiplies negative ones, for tokens of the prompt and the output."""
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    top_logprobs: int | None = None
    """Not None: report the token's log probability, and this many of the likeliest tokens."""


@dataclass(slots=True)
class Row:
    """One sequence's share of a step: compute the KV of positions `start` up to `end`."""

    tokens: Sequence[int]
    """The sequence from position 0, at least `end` long. The scheduler passes an `array("i")`."""
    start: int
    end: int
    pages: Sequence[int]
    """Position p lives in `pages[p // PAGE_TOKENS]`. The positions before `start` are filled."""
    samples: int = 0
    """Sample the token that follows each of this many last positions."""
    sampling: Sampling = Sampling()
    prompt_length: int = 0
    """Where output tokens begin, for the penalties."""
    masks: Sequence[bytes | None] = ()
    """Empty, or one per sample. Bit `t % 8` of byte `t // 8` is set if token t is allowed."""
    folded: int = 0
    """For a call that runs one layer, on a back end that `folds`: how many leading pages have only that layer
    in memory. That of page number i stands in place of layer `i % layers` of `pages[i]`, and is only read."""


class Sampled(NamedTuple):
    """One sampled token, with its log probabilities if they were asked for."""

    token: int
    logprob: float | None = None
    """The model's own, before anything in `Sampling` is applied."""
    top: Sequence[tuple[int, float]] = ()
    """Tokens with their log probabilities, likeliest first."""


@dataclass(frozen=True, slots=True)
class Swapping:
    """Asks for a back end that `Swaps`, because not all of the worker's models fit in `weightMemory`."""

    folder: Path
    """For a cache of weights in the back end's own layout. It may not exist yet, and workers may share it."""
    digest: bytes
    """Changes with the checkpoint and with `weight_format`."""
    report: Callable[[Fault], None] = lambda _: None
    """Counts a file that was `damaged`, or that the `disk` did not take."""


@dataclass(frozen=True, slots=True)
class BackendConfig:
    """What a back end's `load` function is given."""

    weight_files: Sequence[Path]
    """The safetensors files of one Hugging Face checkpoint."""
    shape: ModelShape
    max_context: int
    pages: int
    threads: int
    kv_format: str = "auto"
    """`bf16`, `f16` or `f32`, or `auto` for the back end's choice. One that it cannot hold is an error."""
    weight_format: str = "bf16"
    """`bf16`, or `int8` for matrices quantised as they are loaded. One that it cannot hold is an error."""
    swapping: Swapping | None = None


class Backend(Protocol):
    """Runs one model's steps and holds its KV pages.

    `run` is called from one thread at a time. Other threads export and import other pages meanwhile.
    """

    @property
    def description(self) -> str:
        """For people, such as `fused (avx2, 2 threads)`."""

    @property
    def kv_format(self) -> NumberFormat:
        """The format of exported and imported pages."""

    @property
    def weight_format(self) -> str:
        """The config's. A back end without this attribute is taken to have only `bf16`."""

    @property
    def folds(self) -> bool:
        """Whether rows may have `folded` pages, which KV overflow needs. Without this attribute: False."""

    @property
    def max_step_tokens(self) -> int:
        """The most positions that the rows of one step may add up to."""

    @property
    def max_step_samples(self) -> int:
        """The most samples that the rows of one step may add up to."""

    def run(self, rows: Sequence[Row], layers: range | None = None) -> list[list[Sampled]]:
        """Run one step and return each row's samples. A row that breaks a limit raises ValueError.

        Only a back end that `folds` is given `layers`, and runs only those. The next call continues with the
        same rows, whose page tables may have changed. The call that runs the last layer returns the samples.
        """

    def export_page(self, page: int) -> bytes:
        """A full page in the wire layout, which the shape's `kv_spec` describes.

        For a dense model that is [layer][key, value][KV head][token][dimension]. A page has its sliding
        layers even when it has left their window.
        """

    def import_page(self, page: int, data: bytes | bytearray | memoryview) -> None:
        """The reverse of `export_page`."""

    def close(self) -> None:
        """Free threads and memory."""


@runtime_checkable
class Rests(Protocol):
    """An optional protocol for a back end that can free its buffers while it is idle."""

    def rest(self) -> None:
        """Quickly free memory that only steps need. No step or copy is under way, and no step is due soon."""


@runtime_checkable
class Swaps(Protocol):
    """An optional protocol for a back end whose weights can leave memory. Its KV pages stay throughout.

    It starts with its weights loaded. These methods are called on a thread of their own, never during its
    own `run`. Meanwhile other models run steps, and this one's pages are exported and imported.
    """

    def unload_weights(self) -> None: ...

    def load_weights(self) -> None:
        """Return when a step would run at full speed. After an exception the weights are still unloaded."""
