"""Mistral's vocabulary, Tekken: control tokens first, and then ranked tokens."""

import base64
import json
from pathlib import Path
from typing import Any

from tercet_core.models import patterns
from tercet_core.models.ranks import BYTE_LETTERS, RankedVocabulary

TEKKEN_NAMES = {"bos_token": "<s>", "eos_token": "</s>"}
_UNLISTED_VERSIONS = ("v1", "v2", "v3", "v7")
_UNLISTED_CONTROLS = (
    *("<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]"),
    *("[TOOL_RESULTS]", "[/TOOL_RESULTS]", "[TOOL_CALLS]", "[IMG]", "<pad>", "[IMG_BREAK]", "[IMG_END]"),
    *("[PREFIX]", "[MIDDLE]", "[SUFFIX]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]", "[TOOL_CONTENT]"),
)
"""The control tokens of the versions whose files do not list them."""
_MAX_CONTROLS = 100_000
_FIRST_RANKED_ID = 1000


def repair_pattern(tokenizer: dict[str, Any]) -> bool:
    """Puts Tekken's pattern in place of Llama 3's, in a `tokenizer.json` of Tekken's tokens. True if it did.

    Mistral Small 3's and its copies have that, as the converter's default. Most copies have no `tekken.json`,
    so the vocabulary is recognised by its single bytes, which follow the control tokens in order.
    """
    match tokenizer:
        case {"pre_tokenizer": {"pretokenizers": [{"pattern": pattern}, *_]}, "model": {"vocab": dict(ids)}}:
            is_tekken = all(ids.get(it) == _FIRST_RANKED_ID + byte for byte, it in BYTE_LETTERS.items())
            if is_tekken and pattern == {"Regex": patterns.LLAMA_3}:
                pattern["Regex"] = patterns.TEKKEN
                return True
    return False


def read_tekken(file: Path) -> RankedVocabulary:
    tekken = json.loads(file.read_bytes())
    config, listed = tekken["config"], tekken.get("special_tokens")
    if listed is None and config["version"] not in _UNLISTED_VERSIONS:
        raise ValueError(f"version {config['version']!r} needs special_tokens, and it has none")
    names = {it["rank"]: it["token_str"] for it in listed} if listed else dict(enumerate(_UNLISTED_CONTROLS))
    controls, total = config["default_num_special_tokens"], config["default_vocab_size"]
    if not (type(controls) is type(total) is int and 0 < controls <= min(total, _MAX_CONTROLS)):
        raise ValueError(f"it cannot have {controls!r} special tokens in a default_vocab_size of {total!r}")
    size = total - controls
    entries = sorted(tekken["vocab"], key=lambda it: it["rank"])[:size]
    if len(entries) != size or any(entry["rank"] != rank for rank, entry in enumerate(entries)):
        raise ValueError(f"its vocab does not have each rank from 0 to {size - 1} once")
    added = {number: names.get(number, f"<SPECIAL_{number}>") for number in range(controls)}
    return RankedVocabulary(
        tokens=[base64.b64decode(entry["token_bytes"], validate=True) for entry in entries],
        first_id=controls,
        pattern=config["pattern"],
        added=added,
        bos=next((number for number, text in added.items() if text == TEKKEN_NAMES["bos_token"]), None),
    )
