"""A model's tokenizer: text to token ids, and each id to its bytes."""

import json
import os
import re
import secrets
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from tokenizers import Tokenizer, normalizers

from tercet_core.errors import UnsupportedModelError
from tercet_core.models.ranks import BYTE_LETTERS
from tercet_core.models.tokenizer import read_tokenizer

_BOUNDARY = secrets.token_hex(16)
"""Marks a place that no token may span. Clients cannot guess it, and it never reaches a model."""

_SLICE_CHARACTERS = 1 << 15
_SAFE_MULTIPLE = 3
"""A text is encoded whole only if it cannot have more than this many times the tokens that fit."""

_SPACE_MARK = "\u2581"
_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_SENTENCEPIECE_STEPS = {"Replace", "ByteFallback", "Fuse", "Strip", "Metaspace"}

_BYTE_OF = {letter: byte for byte, letter in BYTE_LETTERS.items()}


class ModelTokenizer:
    """A model's vocabulary, with guards against injected control tokens. It is thread-safe."""

    def __init__(self, file: Path, size: int = sys.maxsize) -> None:
        """`size` is the model's `vocab_size`. Tokens past it are left out."""
        # Texts are encoded one at a time, so the library's thread per core would only idle.
        os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
        try:
            self._tokenizer = tokenizer = Tokenizer.from_str(read_tokenizer(file, size))
        except Exception as error:  # The library raises nothing narrower.
            raise UnsupportedModelError(f"cannot read the tokenizer {file}: {error}") from None
        tokenizer.no_truncation()
        tokenizer.no_padding()
        steps = _decoder_steps(tokenizer)
        self._byte_level = steps == {"ByteLevel"}
        self._byte_fallback = "ByteFallback" in steps
        self._word_piece = steps == {"WordPiece"}
        sentencepiece = steps & {"Replace", "Metaspace"} and steps <= _SENTENCEPIECE_STEPS
        if not (self._byte_level or self._word_piece or sentencepiece):
            found = ", ".join(sorted(steps)) or "none"
            raise UnsupportedModelError(
                f"the decoder of {file} ({found}) is not supported; "
                "use byte-level BPE, SentencePiece or WordPiece"
            )
        self.marks_start = self._word_piece or (
            not self._byte_level and tokenizer.decoder.decode([f"{_SPACE_MARK}a"]) == "a"
        )
        """Whether a text's first word gets a space that is not part of the text."""

        added = tokenizer.get_added_tokens_decoder()
        self._added = {number: token.content for number, token in added.items()}
        self.added = frozenset(added)
        self.special = frozenset(number for number, token in added.items() if token.special)
        self._controls = _any_of(self._added[number] for number in self.special)
        self._markup = _any_of(text for text in self._added.values() if len(text) > 1 and text.strip())
        # llguidance matches these by their ids alone, and never as text.
        self._markers = {
            text: number
            for number, text in self._added.items()
            if number in self.special or (text.startswith("<") and text.endswith(">"))
        }
        self.tags = frozenset(self._markers.values()) - self.special
        """Added tokens such as `<code>`, which are text to the reader but not to llguidance."""
        self._marker_pattern = _any_of(self._markers)
        self._marker_tokens: dict[tuple[str, ...], frozenset[int]] = {}
        self._pieces: dict[int, bytes] = {}
        self.texts: dict[int, str] = {}
        """The text of each token that `piece` has seen, if it is whole characters and not special."""
        self.longest_token: int = max(map(len, tokenizer.get_vocab()), default=1)
        """No token covers more characters than this."""

    def token_id(self, token: str) -> int | None:
        return self._tokenizer.token_to_id(token)

    def name(self, token: int) -> str | None:
        """The reverse of `token_id`."""
        return self._tokenizer.id_to_token(token)

    def spans(self, text: str) -> list[tuple[int, int]]:
        """The characters of each token of a raw prompt. A token that the tokenizer adds has (0, 0)."""
        return self._tokenizer.encode_batch([text])[0].offsets

    def surely_exceeds(self, text: str, tokens: int) -> bool:
        """Whether the text has more than this many tokens, found without encoding all of it at once.

        Encoding takes about 400 bytes a token. Slices are counted only until the rest is safe to encode even
        at a token for each byte, so False means only that the whole text is safe to encode.
        """
        safe = max(_SAFE_MULTIPLE * tokens, _SLICE_CHARACTERS)
        cut = len(_BOUNDARY) + self.longest_token  # More tokens than cutting the text can add.
        least, most = 0, len(text.encode())
        for part in _slices(text):
            if most <= safe:
                break
            count = len(self.encode_chat(part))
            if (least := least + count - cut) > tokens:
                return True
            most -= len(part.encode()) - count
        return False

    def count_in_slices(self, text: str) -> int:
        return sum(len(self.encode_chat(part)) for part in _slices(text))

    def encode_prompt(self, text: str) -> list[int]:
        """Encodes a raw prompt. It gets the tokens that the tokenizer adds, but not a second BOS."""
        ids = self._encode(text, add_special_tokens=True)
        doubled = len(ids) > 1 and ids[0] == ids[1] and ids[0] in self.special
        return ids[1:] if doubled and not text.startswith(self._added[ids[0]] * 2) else ids

    def encode_input(self, text: str, *, lower_case: bool) -> list[int]:
        """Encodes a text to embed as sentence-transformers does. A control token in it stays one."""
        (encoded,) = (self._lower_casing if lower_case else self._tokenizer).encode_batch_fast([text])
        return encoded.ids

    def reserve(self, is_control: Callable[[str], bool]) -> None:
        """Has `protect` cover more added tokens. Call it before the tokenizer is shared."""
        chosen = (it for it in self._added.values() if self._markup.fullmatch(it) and is_control(it))
        self._controls = _any_of({*chosen, *(self._added[number] for number in self.special)})

    def protect(self, text: str, *, untrusted: bool = False) -> str:
        """Marks a message's text so that `encode_chat` reads no control token in it.

        In `untrusted` text, such as a tool's, this covers all added tokens: Qwen's tags are not special.
        """
        return (self._markup if untrusted else self._controls).sub(
            lambda match: match[0][0] + _BOUNDARY + self.protect(match[0][1:], untrusted=untrusted), text
        )

    def split_at_markers(self, text: str) -> list[str | int]:
        """Splits a format's fixed text into plain text and the ids of its control tokens and tags."""
        return [self._markers.get(part, part) for part in self._marker_pattern.split(text) if part]

    def marker_tokens(self, texts: tuple[str, ...]) -> frozenset[int]:
        if texts not in self._marker_tokens:
            parts = (part for text in texts for part in self.split_at_markers(text))
            self._marker_tokens[texts] = frozenset(part for part in parts if isinstance(part, int))
        return self._marker_tokens[texts]

    def encode_chat(self, text: str) -> list[int]:
        """Encodes a rendered chat template, which has written its own BOS."""
        first, *others = text.split(_BOUNDARY)
        ids = self._encode(first)
        if others:
            # A newline takes the place of the start, which SentencePiece would mark with a space.
            lead = "" if self._byte_level else "\n"
            skipped = len(self._encode(lead))
            for part in others:
                ids += self._encode(lead + part)[skipped:]
        return ids

    def decode(self, tokens: Sequence[int]) -> str:
        return self._tokenizer.decode(tokens, skip_special_tokens=False)

    def piece(self, token: int) -> bytes:
        """A token's bytes, which may be part of a character. Empty for ids that only pad the vocabulary."""
        piece = self._pieces.get(token)
        if piece is None:
            piece = self._pieces[token] = self._token_bytes(token)
            if token not in self.special:
                with suppress(UnicodeDecodeError):
                    self.texts[token] = piece.decode()
        return piece

    def _token_bytes(self, token: int) -> bytes:
        name: str = self._tokenizer.id_to_token(token) or ""
        if self._byte_level:
            literal = token in self._added or not all(letter in _BYTE_OF for letter in name)
            return name.encode() if literal else bytes(_BYTE_OF[letter] for letter in name)
        if self._word_piece and name:
            return (name[2:] if name.startswith("##") else f" {name}").encode()
        if self._byte_fallback and (match := _BYTE_TOKEN.fullmatch(name)):
            return bytes.fromhex(match[1])
        return name.replace(_SPACE_MARK, " ").encode()

    @cached_property
    def _lower_casing(self) -> Tokenizer:
        copy = Tokenizer.from_str(self._tokenizer.to_str())
        copy.normalizer = normalizers.Sequence([normalizers.Lowercase(), *filter(None, [copy.normalizer])])
        return copy

    def _encode(self, text: str, *, add_special_tokens: bool = False) -> list[int]:
        # Unlike `encode`, this releases the GIL and computes no offsets.
        (encoded,) = self._tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        return encoded.ids


def _slices(text: str) -> Iterator[str]:
    return (text[at : at + _SLICE_CHARACTERS] for at in range(0, len(text), _SLICE_CHARACTERS))


def _any_of(texts: Iterable[str]) -> re.Pattern[str]:
    options = "|".join(map(re.escape, sorted(texts, key=len, reverse=True)))
    return re.compile(f"({options or '(?!)'})")


def _decoder_steps(tokenizer: Tokenizer) -> set[str]:
    if tokenizer.decoder is None:
        return set()
    decoder = json.loads(tokenizer.decoder.__getstate__())
    return {step["type"] for step in decoder.get("decoders", [decoder])}
