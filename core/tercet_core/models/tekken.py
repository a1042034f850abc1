"""Reads Mistral's `tekken.json`: control tokens first, then ranked tokens, with the pattern in the file."""

import base64
import json
from pathlib import Path

from tercet_core.models.ranks import RankedVocabulary

TEKKEN_NAMES = {"bos_token": "<s>", "eos_token": "</s>"}
_UNLISTED_VERSIONS = ("v1", "v2", "v3", "v7")
_UNLISTED_CONTROLS = (
    *("<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]"),
    *("[TOOL_RESULTS]", "[/TOOL_RESULTS]", "[TOOL_CALLS]", "[IMG]", "<pad>", "[IMG_BREAK]", "[IMG_END]"),
    *("[PREFIX]", "[MIDDLE]", "[SUFFIX]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]", "[TOOL_CONTENT]"),
)
"""The control tokens of the versions whose files do not list them."""
_MAX_CONTROLS = 100_000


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
