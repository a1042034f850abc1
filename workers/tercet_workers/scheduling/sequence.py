"""The state of one request's tokens on one worker."""

from array import array
from dataclasses import dataclass, field
from enum import Enum, auto

from tercet_core.models.grammar import GrammarMatcher
from tercet_proto.keys import PAGE_TOKENS, page_keys
from tercet_workers.backends.base import Row, Sampling
from tercet_workers.scheduling.ngram import NgramProposer
from tercet_workers.scheduling.prompt_scores import PromptScoring

DEFAULT_TPOT_SECONDS = 0.1


class SequenceStatus(Enum):
    """Where a sequence is in its life on this worker."""

    WAITING = auto()
    """It is new or preempted, and holds no pages."""
    WAITING_FOR_KV = auto()
    """It has reserved pages, which are being loaded from a lower tier or a peer."""
    RUNNING = auto()
    FINISHED_STOP = auto()
    FINISHED_LENGTH = auto()
    FINISHED_GRAMMAR_ERROR = auto()
    FINISHED_ABORTED = auto()


@dataclass(eq=False, slots=True)
class Sequence:
    """A request's tokens and settings, and the scheduler's state for it."""

    tokens: "array[int]"
    """The prompt, then the output so far."""
    prompt_length: int
    root_key: bytes
    max_tokens: int = 0
    """The limit on output. 0: only the KV is wanted, and the pages stay held until it is removed."""
    stop_tokens: frozenset[int] = frozenset()
    sampling: Sampling = field(default_factory=Sampling)
    wants_handoff: bool = False
    source_pages: int = 0
    """How many of its first pages a peer is thought to have."""
    tpot_seconds: float = DEFAULT_TPOT_SECONDS
    flex: bool = False
    grammar: GrammarMatcher | None = None
    """Has accepted all of the output so far."""
    scoring: PromptScoring | None = None
    """Set until every token of the prompt but the first has its log probability."""

    status: SequenceStatus = SequenceStatus.WAITING
    pages: list[int] = field(default_factory=list)
    computed: int = 0
    """The positions before this one have their KV in `pages`."""
    handoff_tail: int = 0
    """How many tokens were left to compute after its KV was loaded. 0: none was loaded."""
    token_deadline: float = 0.0
    """When its next token must come, to keep its mean within `tpot_seconds`. 0: it has had none yet."""
    preemptible: bool = False
    """Interactive work may preempt it. True for flex work, unless `StarvationGuard` has promoted it."""
    furthest: int = 0
    progress_time: float = 0.0
    """The furthest position that a flex sequence has computed, and when it got there or was added."""
    overflows: bool = False
    """It is longer than the hot tier, and `pages` follow `OverflowLayout`."""
    lost_page: int = -1
    overflow_retries: int = 0
    """The furthest page that the lower tiers lost during overflow, and how often they lost no later one."""
    proposer: NgramProposer | None = None
    grammar_error: str = ""
    _keys: list[bytes] = field(default_factory=list)

    @property
    def generates(self) -> bool:
        return self.max_tokens > 0

    @property
    def pending(self) -> int:
        """How many of its tokens have no KV yet."""
        return len(self.tokens) - self.computed

    @property
    def row_tokens(self) -> int:
        """The most positions in its next row. A row that scores the prompt stops before the last position."""
        return self.pending - bool(self.scoring)

    def row_limit(self, samples: int) -> int:
        """Like `row_tokens`, in a step with room for that many more samples."""
        if self.scoring:
            return min(self.row_tokens, self.scoring.position + samples - self.computed)
        return self.pending

    def scores_in(self, count: int) -> int:
        """How many of the prompt's tokens a row of `count` positions would score."""
        return max(0, self.computed + count - self.scoring.position) if self.scoring else 0

    @property
    def decoding(self) -> bool:
        """Its next token needs only one more position."""
        return self.generates and self.pending == 1

    @property
    def waiting_for_kv(self) -> bool:
        return self.status is SequenceStatus.WAITING_FOR_KV

    @property
    def runnable(self) -> bool:
        """It has work for an ordinary step, and the pages for it."""
        fits = self.computed < len(self.tokens) <= len(self.pages) * PAGE_TOKENS
        return fits and self.status is SequenceStatus.RUNNING and not self.overflows

    @property
    def tokens_left(self) -> int:
        return self.prompt_length + self.max_tokens - len(self.tokens)

    @property
    def missing_pages(self) -> int:
        return 0 if self.overflows else -(-len(self.tokens) // PAGE_TOKENS) - len(self.pages)

    @property
    def reusable_pages(self) -> int:
        """How many pages may come from elsewhere. The last position must run here, to sample from it."""
        return (self.scoring.position if self.scoring else len(self.tokens) - self.generates) // PAGE_TOKENS

    def keys(self, stop: int, start: int = 0) -> list[bytes]:
        """The keys of a range of its full pages."""
        known = len(self._keys)
        if known < stop:
            parent = self._keys[-1] if known else self.root_key
            self._keys += page_keys(parent, self.tokens[known * PAGE_TOKENS : stop * PAGE_TOKENS])
        return self._keys[start:stop]

    def next_row(self, count: int) -> Row:
        """The row that computes its next `count` positions, and samples if those are the last."""
        if scoring := self.scoring:
            end = self.computed + count
            masks = [scoring.mask(token) for token in self.tokens[scoring.position + 1 : end + 1]]
            return Row(self.tokens, self.computed, end, self.pages, len(masks), scoring.sampling, masks=masks)
        samples = self.generates and count == self.pending
        return Row(
            tokens=self.tokens,
            start=self.computed,
            end=self.computed + count,
            pages=self.pages,
            samples=int(samples),
            sampling=self.sampling,
            prompt_length=self.prompt_length,
            masks=[self.grammar.mask] if samples and self.grammar else (),
        )
