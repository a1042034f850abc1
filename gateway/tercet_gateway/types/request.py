"""The request that every HTTP API becomes and every engine serves: token ids in, token ids out."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple, Protocol

from tercet_core.models.grammar import GrammarTokenizer
from tercet_core.runtime.tracing import RequestTrace
from tercet_core.settings.process import Task
from tercet_gateway.types.errors import RequestError
from tercet_gateway.types.images import Image

FinishReason = Literal["stop", "length", "tool_calls"]
"""Engines give only the first two. The output parser adds the third."""
Cancel = Callable[[], object]
MAX_LOGIT_BIAS = 100
"""In either direction, as at OpenAI and in vLLM."""


class ModelRevision(NamedTuple):
    """A model's source and revision. Token ids mean the same on all workers that share these."""

    source: str
    revision: str | None
    adapter: str = ""
    """The source and revision of the LoRA adapter that is applied to it."""


@dataclass(frozen=True, slots=True)
class SamplingParams:
    """How the next token is drawn."""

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
    """A Lark grammar that the output must follow."""

    source: str
    tokenizer: Callable[[], GrammarTokenizer]
    """Needed only if the gateway has to check tokens itself. The first call is slow."""


class EmbeddingBatch(NamedTuple):
    """Inputs that one worker embeds in one call."""

    inputs: Sequence[Sequence[int]]
    dimensions: int | None = None


@dataclass(frozen=True, slots=True)
class EngineRequest:
    """One sequence to generate. With the output so far, it is all that a worker needs to resume it."""

    model: str
    model_revision: ModelRevision
    tenant: str
    prompt: Sequence[int]
    sampling: SamplingParams
    max_tokens: int | None = None
    """None: until the context is full. 0: the prompt fills it, and is only read; see `for_worker`."""
    stop_tokens: frozenset[int] = frozenset()
    tpot_seconds: float | None = None
    """The time per output token that its worker aims for."""
    flex: bool = False
    """It uses only the capacity that interactive requests leave."""
    grammar: Grammar | None = None
    prompt_logprobs: bool = False
    """Score the prompt too. No cache holds logits, so its decode worker computes all of it."""
    images: Sequence[Image] = ()
    """One for each placeholder in the prompt, which then also has padding; see `images.py`."""
    embedding: EmbeddingBatch | None = None
    """Set to embed these, and generate nothing. `prompt` is then the longest of them."""
    choice: int = 0
    fingerprint: bytes | None = None
    """The weights that produced its first token. It may resume only on the same ones."""
    trace: RequestTrace = RequestTrace()  # noqa: RUF009

    @property
    def task(self) -> Task:
        return "embed" if self.embedding else "generate"

    @property
    def inputs(self) -> Sequence[Sequence[int]]:
        """Each token sequence that its worker reads."""
        return self.embedding.inputs if self.embedding else [self.prompt]

    @property
    def reuses_kv(self) -> bool:
        """Whether KV from a cache or a prefill worker spares its decode worker the prompt."""
        return not (self.prompt_logprobs or self.embedding)

    def for_worker(self) -> "EngineRequest":
        """Engines need room to write a token. So they write the last one of a prompt that fills the context.

        A bias forces it, and changes no log probability.
        """
        if self.max_tokens != 0:
            return self
        *prompt, last = self.prompt
        forced = SamplingParams(
            0, 0, logit_bias={last: MAX_LOGIT_BIAS}, top_logprobs=self.sampling.top_logprobs
        )
        return replace(self, prompt=prompt, max_tokens=1, sampling=forced)

    @classmethod
    def probe(cls, model: str, revision: ModelRevision, task: Task = "generate") -> "EngineRequest":
        """The smallest request: one token in, one token or vector out."""
        embedding = EmbeddingBatch([[0]]) if task == "embed" else None
        return cls(model, revision, "", [0], SamplingParams(0), max_tokens=1, embedding=embedding)


class Logprobs(NamedTuple):
    """A token's log probability, and the likeliest tokens at its position."""

    logprob: float
    top: Sequence[tuple[int, float]]


class PrefillReport(NamedTuple):
    """Where a prompt's KV came from, and how long the prompt waited on its worker."""

    cached_tokens: int
    transferred_tokens: int
    queue_seconds: float


class TokenConsumer(Protocol):
    """Receives a sequence's output. Calls come from the event loop and must not block."""

    def on_tokens(
        self, tokens: list[int], logprobs: Sequence[Logprobs], finish: FinishReason | None
    ) -> None: ...

    def on_error(self, error: RequestError) -> None:
        """The sequence has failed, and would fail on any worker."""


class GenerationListener(TokenConsumer, Protocol):
    """Receives the events of a sequence on one worker."""

    def on_prefill_done(self, report: PrefillReport) -> None: ...

    def on_prompt_logprobs(self, logprobs: Sequence[Logprobs]) -> None:
        """The next of the prompt's scores, which begin at its second token. All come before any output."""

    def on_embeddings(self, vectors: Sequence[bytes]) -> None:
        """Each input's vector, as little-endian float32. A finish with no token follows."""

    def on_worker_lost(self, reason: str) -> None:
        """This worker cannot finish the sequence, but another might."""
