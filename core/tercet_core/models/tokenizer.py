"""Reads `tokenizer.json` without the tokens that the model has no embedding for.

Some checkpoints add a token, often for padding, and leave `vocab_size` as it was. Without that token, a
prompt that spells it is encoded as ordinary text, and no grammar can ask for it.
"""

import json
from pathlib import Path
from typing import Any


def read_tokenizer(file: Path, vocabulary_size: int) -> str:
    """The tokenizer's JSON text. Raises OSError or ValueError."""
    text = file.read_text("utf-8-sig")
    try:
        tokenizer = json.loads(text)
        return json.dumps(tokenizer) if _truncate(tokenizer, vocabulary_size) else text
    except (AttributeError, LookupError, TypeError):
        raise ValueError("it does not have the fields of a tokenizer") from None


def _truncate(tokenizer: dict[str, Any], size: int) -> bool:
    """Removes the tokens whose ids are `size` or more. Returns whether there were any."""
    added, model = tokenizer.get("added_tokens", []), tokenizer["model"]
    vocabulary = model["vocab"]
    tokenizer["added_tokens"] = [token for token in added if token["id"] < size]
    if isinstance(vocabulary, list):
        model["vocab"] = vocabulary[:size]
    elif extra := {token for token, number in vocabulary.items() if number >= size}:
        model["vocab"] = {token: number for token, number in vocabulary.items() if number < size}
        pairs = (merge.split(" ") if isinstance(merge, str) else merge for merge in model.get("merges", ()))
        model["merges"] = [pair for pair in pairs if extra.isdisjoint((*pair, "".join(pair)))]
    return len(tokenizer["added_tokens"]) < len(added) or len(model["vocab"]) < len(vocabulary)
