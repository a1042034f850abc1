"""The request that every HTTP API becomes and every engine serves: token ids in, token ids out."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, Protocol

from tercet_core.models.grammar import GrammarTokenizer
from tercet_core.runtime.tracing import RequestTrace
from tercet_gateway.types.errors import RequestError

FinishReason = Literal["stop", "length", "tool_calls"]
"""Engines know only the first two."""


class ModelRevision(NamedTuple):
    """Where a model's files come from. Token ids mean the same on all workers with one origin."""

    source: str
    revision: str | None


@dataclass(frozen=True, slots=True)
class SamplingParams:
    seed: int
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    top_logprobs: int | None = None
    """None: no log probabilities at all."""
    seeded: bool = True
    """Whether the client chose the seed."""
    chosen: frozenset[str] = frozenset()
    """The fields that the client set. The model's defaults replace only the others."""


class Grammar(NamedTuple):
    source: str
    lexicon: Callable[[], GrammarTokenizer]
    """For an engine that leaves the grammar to the gateway. The first call is slow."""


@dataclass(frozen=True, slots=True)
class EngineRequest:
    """One sequence to generate. With the tokens generated so far, it is all that a worker needs to go on."""

    model: str
    model_revision: ModelRevision
    tenant: str
    prompt: Sequence[int]
    sampling: SamplingParams
    max_tokens: int | None = None
    """None: until the context is full."""
    stop_tokens: frozenset[int] = frozenset()
    tpot_seconds: float | None = None
    """The target that its worker schedules for."""
    flex: bool = False
    """It gets what other requests leave."""
    grammar: Grammar | None = None
    choice: int = 0
    fingerprint: bytes | None = None
    """Of the weights that wrote its first token. No others may go on from there."""
    trace: RequestTrace = RequestTrace()  # noqa: RUF009


class Logprobs(NamedTuple):
    logprob: float
    top: Sequence[tuple[int, float]]


class PrefillReport(NamedTuple):
    cached_tokens: int
    transferred_tokens: int
    queue_seconds: float


class GenerationListener(Protocol):
    """Hears what becomes of a sequence on one worker. Calls come from the event loop and must not block."""

    def on_prefill_done(self, report: PrefillReport) -> None: ...

    def on_tokens(
        self, tokens: Sequence[int], logprobs: Sequence[Logprobs], finish: FinishReason | None
    ) -> None: ...

    def on_worker_lost(self, reason: str) -> None:
        """This worker will not go on, but another might."""

    def on_error(self, error: RequestError) -> None:
        """No worker would."""
