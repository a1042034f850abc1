"""Which tokens a grammar allows next, by llguidance. All of its state follows from the output so far."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from tercet_core.errors import UnsupportedModelError
from tercet_core.models.tokenizer import read_tokenizer
from tercet_core.shape import read_json

GRAMMAR_LIMITS = LLParserLimits(verbose_errors=False)


class GrammarError(Exception):
    """The grammar is wrong or too costly, or the output does not fit it."""


class GrammarTokenizer:
    """A model's tokens, indexed for masks. Making one holds the GIL for some tenths of a second."""

    def __init__(self, folder: Path, size: int) -> None:
        self.size = size
        named = read_json(folder / "config.json").get("eos_token_id")
        ends = [
            it
            for it in (named if isinstance(named, list) else [named])
            if isinstance(it, int) and 0 <= it < size
        ]
        try:
            self.tokenizer = LLTokenizer(read_tokenizer(folder / "tokenizer.json", size), size, ends or None)
        except (OSError, ValueError, TypeError, OverflowError) as error:
            raise UnsupportedModelError(f"grammars cannot use the tokenizer in {folder}: {error}") from None


class GrammarMatcher:
    """For one thread at a time. Compiling, which is the slow part, lets go of the GIL."""

    def __init__(
        self,
        lexicon: GrammarTokenizer,
        grammar: str,
        stop_tokens: Collection[int],
        output: Sequence[int] = (),
    ) -> None:
        self._matcher = LLMatcher(lexicon.tokenizer, grammar, log_level=0, limits=GRAMMAR_LIMITS)
        self._stops = frozenset(token for token in stop_tokens if token < lexicon.size)
        self._ends = self._stops.union(lexicon.tokenizer.eos_tokens)
        self.mask = b""
        """Bit `t % 8` of byte `t // 8` is set if token t may come next. Some token always may."""
        self.follow(output)

    def allows(self, token: int) -> bool:
        return _has(self.mask, token)

    def allowed(self) -> Iterator[int]:
        return (
            8 * at + bit for at, byte in enumerate(self.mask) if byte for bit in range(8) if byte >> bit & 1
        )

    def follow(self, tokens: Sequence[int]) -> None:
        """Go on past these tokens, of which none is a stop token."""
        self._matcher.consume_tokens(list(tokens))
        self.mask = self._next_mask()

    def ahead(self, draft: Sequence[int]) -> list[bytes]:
        """The mask after each token of a draft, as far as the draft is allowed. The state stays as it is."""
        masks, taken = [self.mask], 0
        with suppress(GrammarError):  # If the matcher has failed, `follow` will say so.
            for token in draft:
                if token in self._ends or not _has(masks[-1], token):
                    break
                self._matcher.consume_token(token)
                taken += 1
                masks.append(self._next_mask())
        if taken:
            self._matcher.rollback(taken)
        return masks[1:]

    def _next_mask(self) -> bytes:
        matcher = self._matcher
        mask = bytearray(matcher.compute_bitmask())
        if matcher.is_error():
            raise GrammarError(matcher.get_error().partition("\n")[0][:300])
        complete = matcher.is_accepting()
        for token in self._ends:
            mask[token // 8] &= ~(1 << token % 8)
            mask[token // 8] |= (complete and token in self._stops) << token % 8
        if mask == bytes(len(mask)):
            raise GrammarError("it allows no token here")
        return bytes(mask)


def _has(mask: bytes, token: int) -> bool:
    return token // 8 < len(mask) and bool(mask[token // 8] >> token % 8 & 1)
