"""Reads tiktoken's files of ranks: Kimi's `tiktoken.model` and Llama's original `tokenizer.model`.

Such a file lacks the pattern that splits a text, which is in its publisher's Python. Another pattern would
give other tokens and no error, so only a vocabulary whose pattern is known here is accepted.
"""

import ast
import base64
import hashlib
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from tercet_core.models import patterns
from tercet_core.models.ranks import RankedVocabulary

LLAMA_NAMES = {"bos_token": "<|begin_of_text|>", "eos_token": "<|end_of_text|>"}
KIMI_MODULES = ("tokenization_kimi", "tokenization_moonshot")


class _Family(NamedTuple):
    pattern: str
    reserved: int
    """The number of control tokens that follow the ranked ones."""
    controls: Mapping[int, str]
    """Their names by position, for a model whose `tokenizer_config.json` lists none."""
    starts_with_bos: bool = True


_KIMI = _Family(patterns.KIMI, 256, {}, False)
_LLAMA_ENDS = dict(enumerate(LLAMA_NAMES.values()))
_BY_DIGEST = {
    "4068f0286fe65a21d98f6b8fad3463b6": _Family(
        patterns.LLAMA_3,
        256,
        _LLAMA_ENDS
        | dict(enumerate(("<|start_header_id|>", "<|end_header_id|>", "<|eom_id|>", "<|eot_id|>"), 6))
        | {10: "<|python_tag|>"},
    ),
    "5ba0bd718a36f9fe9d57ff0b096ea240": _Family(
        patterns.LLAMA_4,
        2048,
        _LLAMA_ENDS
        | dict(enumerate(("<|header_start|>", "<|header_end|>", "<|eom|>", "<|eot|>"), 5))
        | {16: "<|python_start|>", 17: "<|python_end|>"},
    ),
}
"""By the start of the SHA-256 of all the tokens, joined."""
_PLAIN_TAG = re.compile(r"</?\w+>")


def read_tiktoken(file: Path, settings: Mapping[str, Any]) -> RankedVocabulary:
    """`settings` is the model's `tokenizer_config.json`."""
    tokens = _read_ranks(file.read_bytes())
    family = _BY_DIGEST.get(hashlib.sha256(b"".join(tokens)).hexdigest()[:32]) or _kimi(file.parent, settings)
    listed = {int(number): it for number, it in (settings.get("added_tokens_decoder") or {}).items()}
    numbers = range(len(tokens), len(tokens) + family.reserved)
    names = {number: it["content"] for number, it in listed.items()}
    if not (names := names or {numbers[at]: name for at, name in family.controls.items()}):
        raise ValueError("tokenizer_config.json has no added_tokens_decoder, which names its control tokens")
    if min(names) < numbers.start:
        raise ValueError(f"tokenizer_config.json gives the id {min(names)} to {names[min(names)]!r} too")
    # Kimi leaves the markers of its calls unflagged, and a user's text could then spell them.
    plain = (n for n, it in listed.items() if not it.get("special") and _PLAIN_TAG.fullmatch(it["content"]))
    return RankedVocabulary(
        tokens=tokens,
        first_id=0,
        pattern=family.pattern,
        added={number: names.get(number, f"<|reserved_token_{number}|>") for number in numbers},
        plain=frozenset(plain),
        bos=numbers.start if family.starts_with_bos else None,
    )


def _read_ranks(content: bytes) -> list[bytes]:
    if re.match(rb"\n.\n", content, re.DOTALL) and b"\0" in content:
        raise ValueError("it is a SentencePiece model; save it as a tokenizer.json with transformers")
    ranked = []
    for number, line in enumerate(content.removeprefix(b"\xef\xbb\xbf").splitlines(), 1):
        if fields := line.split():
            try:
                token, rank = fields
                ranked.append((int(rank), base64.b64decode(token, validate=True)))
            except ValueError:
                raise ValueError(f"line {number} is not a token in base64 and its rank") from None
    ranked.sort()
    if not ranked:
        raise ValueError("it is empty")
    if any(rank != at for at, (rank, _) in enumerate(ranked)):
        raise ValueError("its ranks do not count up from 0")
    return [token for _, token in ranked]


def _kimi(folder: Path, settings: Mapping[str, Any]) -> _Family:
    """Recognises Kimi by its tokenizer's class. If that code is there, its pattern must be the known one."""
    classes = str(settings.get("auto_map"))
    if not (module := next((it for it in KIMI_MODULES if f"{it}.TikTokenTokenizer" in classes), None)):
        raise ValueError(
            "it does not say how text is split, and Tercet knows that only for Kimi, Llama 3 and Llama 4; "
            "add a tokenizer.json"
        )
    if (code := folder / f"{module}.py").is_file() and _stated_patterns(code) != {_KIMI.pattern}:
        raise ValueError(f"pat_str in {code.name} is not the pattern that Tercet knows; add a tokenizer.json")
    return _KIMI


def _stated_patterns(code: Path) -> set[str]:
    """The strings that each assignment to `pat_str` lists, joined as alternatives. Nothing is run."""
    try:
        nodes = ast.walk(ast.parse(code.read_bytes()))
    except (SyntaxError, RecursionError, MemoryError):
        raise ValueError(f"{code.name}, which has its pattern, is not valid Python") from None
    values = (it.value for it in nodes if isinstance(it, ast.Assign) and _is_pattern(it.targets[0]))
    parts = ([it.value for it in ast.walk(value) if isinstance(it, ast.Constant)] for value in values)
    return {"|".join(str(it) for it in part if it != "|") for part in parts}


def _is_pattern(target: ast.expr) -> bool:
    return getattr(target, "id", None) == "pat_str" or getattr(target, "attr", None) == "pat_str"
