"""Writes a ranked vocabulary as a `tokenizer.json`, which the gateway, llguidance and vLLM read."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

_VISIBLE = {*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)}
_HIDDEN = [byte for byte in range(256) if byte not in _VISIBLE]
BYTE_LETTERS = {byte: chr(byte) for byte in _VISIBLE} | {byte: chr(256 + i) for i, byte in enumerate(_HIDDEN)}
"""Byte-level BPE writes a visible byte as itself, and the others as the characters from U+0100 on."""

_BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}


@dataclass(frozen=True)
class RankedVocabulary:
    """Tokens in the order in which they merge, and what else is needed to encode a text with them."""

    tokens: Sequence[bytes]
    first_id: int
    pattern: str
    """A regular expression for the pieces of a text. No token spans two."""
    added: Mapping[int, str]
    """The control tokens, by id."""
    plain: frozenset[int] = frozenset()
    """Those of `added` that are shown as text."""
    bos: int | None = None
    """The token with which a raw prompt starts."""

    def to_tokenizer(self) -> dict[str, Any]:
        """Raises ValueError if some text could not be encoded, or a token would have two ids."""
        names = [token.decode("latin-1").translate(BYTE_LETTERS) for token in self.tokens]
        ranks = {name: rank for rank, name in enumerate(names)}
        ids = {name: self.first_id + rank for name, rank in ranks.items()}
        ids |= {text: number for number, text in self.added.items()}
        if len(ids) < len(names) + len(self.added) or "" in ids:
            raise ValueError("a token is empty or is listed twice")
        if not ranks.keys() >= {*BYTE_LETTERS.values()}:
            raise ValueError("it lacks a token for some single byte")
        merges = [pair for name in names if (pair := _last_merge(name, ranks))]
        split = {"type": "Split", "pattern": {"Regex": self.pattern}, "behavior": "Isolated", "invert": False}
        flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
        return {
            "version": "1.0",
            "added_tokens": [
                {"id": number, "content": text, "special": number not in self.plain, **flags}
                for number, text in sorted(self.added.items())
            ],
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": [split, _BYTE_LEVEL]},
            "post_processor": None if self.bos is None else _starting_with(self.added[self.bos], self.bos),
            "decoder": _BYTE_LEVEL,
            "model": {"type": "BPE", "vocab": ids, "merges": merges, "ignore_merges": True},
        }


def _last_merge(token: str, ranks: Mapping[str, int]) -> list[str] | None:
    """The pair from which tiktoken forms this token. None if it forms it only as a whole piece.

    tiktoken merges the neighbours whose joint text has the lowest rank. Within a token's span that goes the
    same way in any text, so each token needs one merge, and its other splits would break ties wrongly.
    """
    parts, never = list(token), len(ranks)
    joined = [ranks.get(token[at : at + 2], never) for at in range(len(token) - 1)]
    while len(parts) > 2 and (lowest := min(joined)) < never:
        at = joined.index(lowest)
        parts[at] += parts.pop(at + 1)
        del joined[at]
        if at:
            joined[at - 1] = ranks.get(parts[at - 1] + parts[at], never)
        if at < len(joined):
            joined[at] = ranks.get(parts[at] + parts[at + 1], never)
    return parts if len(parts) == 2 else None


def _starting_with(text: str, number: int) -> dict[str, Any]:
    start = {"SpecialToken": {"id": text, "type_id": 0}}
    first, second = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
    return {
        "type": "TemplateProcessing",
        "single": [start, first],
        "pair": [start, first, start, second],
        "special_tokens": {text: {"id": text, "ids": [number], "tokens": [text]}},
    }
