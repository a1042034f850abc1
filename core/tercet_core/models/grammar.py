"""Token masks for constrained decoding, computed by llguidance."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from tercet_core.errors import UnsupportedModelError
from tercet_core.models.tokenizer import end_tokens, read_tokenizer, require_vocabulary

GRAMMAR_LIMITS = LLParserLimits(verbose_errors=False)


class GrammarError(Exception):
    """A grammar is invalid or too costly, or the output does not match it."""


class GrammarTokenizer:
    """A model's vocabulary, indexed for masks. Building one holds the GIL for some tenths of a second."""

    def __init__(self, folder: Path, size: int) -> None:
        self.size = size
        file = require_vocabulary(folder, str(folder))
        eos = [token for token in end_tokens(folder) if token < size]
        try:
            self.tokenizer = LLTokenizer(read_tokenizer(file, size), size, eos or None)
        except (OSError, ValueError, TypeError, OverflowError) as error:
            raise UnsupportedModelError(f"grammars cannot use the tokenizer in {folder}: {error}") from None


class GrammarMatcher:
    """Tracks one sequence's position in a grammar, and gives the mask of the tokens that may come next.

    Its state depends only on the output so far, so another worker can rebuild it. It is not thread-safe. The
    constructor compiles the grammar, which is the slow part, without holding the GIL.
    """

    def __init__(
        self,
        tokenizer: GrammarTokenizer,
        grammar: str,
        stop_tokens: Collection[int],
        output: Sequence[int] = (),
    ) -> None:
        self._matcher = LLMatcher(tokenizer.tokenizer, grammar, log_level=0, limits=GRAMMAR_LIMITS)
        self._stop_tokens = frozenset(token for token in stop_tokens if token < tokenizer.size)
        self._end_tokens = self._stop_tokens.union(tokenizer.tokenizer.eos_tokens)
        self.mask = b""
        """Bit `t % 8` of byte `t // 8` is set if token t may come next. At least one bit is set."""
        self.accept_tokens(output)

    def allows(self, token: int) -> bool:
        return _is_set(self.mask, token)

    def allowed(self) -> Iterator[int]:
        return (
            8 * at + bit for at, byte in enumerate(self.mask) if byte for bit in range(8) if byte >> bit & 1
        )

    def accept_tokens(self, tokens: Sequence[int]) -> None:
        """Advances past `tokens`, which must not include a stop token."""
        self._matcher.consume_tokens(list(tokens))
        self.mask = self._next_mask()

    def draft_masks(self, draft: Sequence[int]) -> list[bytes]:
        """The mask after each draft token, up to the first that is not allowed. It does not advance."""
        masks, consumed = [self.mask], 0
        with suppress(GrammarError):  # `accept_tokens` reports a failed matcher.
            for token in draft:
                if token in self._end_tokens or not _is_set(masks[-1], token):
                    break
                self._matcher.consume_token(token)
                consumed += 1
                masks.append(self._next_mask())
        if consumed:
            self._matcher.rollback(consumed)
        return masks[1:]

    def _next_mask(self) -> bytes:
        matcher = self._matcher
        mask = bytearray(matcher.compute_bitmask())
        if matcher.is_error():
            raise GrammarError(matcher.get_error().partition("\n")[0][:300])
        complete = matcher.is_accepting()
        for token in self._end_tokens:
            mask[token // 8] &= ~(1 << token % 8)
            mask[token // 8] |= (complete and token in self._stop_tokens) << token % 8
        if mask == bytes(len(mask)):
            raise GrammarError("it allows no token here")
        return bytes(mask)


def _is_set(mask: bytes, token: int) -> bool:
    return token // 8 < len(mask) and bool(mask[token // 8] >> token % 8 & 1)
