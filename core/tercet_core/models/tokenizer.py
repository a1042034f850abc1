"""Finds a model's vocabulary, and reads it as a `tokenizer.json` whatever form it has. No model code runs.

Some checkpoints add a token, often for padding, and leave `vocab_size` as it was. Such a token is left out,
so a prompt that spells it is encoded as ordinary text, and no grammar can ask for it.
"""

import fnmatch
import hashlib
import json
from collections.abc import Collection
from pathlib import Path
from typing import Any

from tercet_core.errors import UnsupportedModelError
from tercet_core.models.config import ModelConfig, eos_tokens, read_json, read_optional_json
from tercet_core.models.tekken import TEKKEN_NAMES, read_tekken, repair_pattern
from tercet_core.models.tiktoken import LLAMA_NAMES, read_tiktoken

VOCABULARY_FILES = (
    "tokenizer.json",
    "tekken.json",
    "tiktoken.model",
    "tokenizer.model",
    "original/tokenizer.model",
)
"""The first that a model has is used."""
_SETTINGS = "tokenizer_config.json"
_USUAL_NAMES = {"tekken.json": TEKKEN_NAMES, "tokenizer.model": LLAMA_NAMES}


def find_vocabulary(folder: Path) -> Path | None:
    return next((folder / name for name in VOCABULARY_FILES if (folder / name).is_file()), None)


def require_vocabulary(folder: Path, owner: str) -> Path:
    if not (file := find_vocabulary(folder)):
        raise UnsupportedModelError(f"{owner} has no tokenizer.json, tekken.json or tiktoken.model")
    return file


def vocabulary_digest(file: Path) -> str:
    """A digest of the files that decide the tokens. Raises OSError."""
    digest = hashlib.sha256(file.read_bytes())
    if file.suffix == ".model" and (settings := _settings_file(file)).is_file():
        digest.update(settings.read_bytes())
    return digest.hexdigest()


def named_tokens(folder: Path) -> dict[str, str]:
    """The text of `bos_token`, `eos_token` and the like, which templates use."""
    file = find_vocabulary(folder)
    named = dict(_USUAL_NAMES.get(file.name, {})) if file else {}
    for source in ("special_tokens_map.json", _SETTINGS):
        for name, value in read_optional_json(folder / source).items():
            text = value.get("content") if isinstance(value, dict) else value
            if name.endswith("_token") and isinstance(text, str):
                named[name] = text
    return named


def end_tokens(folder: Path) -> list[int]:
    """The ids that end a sequence. Those in `config.json` count only if `generation_config.json` has none.

    Some configs hold an id that is only their class's default, and is an ordinary token in the vocabulary.
    """
    generation = read_optional_json(folder / "generation_config.json")
    return eos_tokens(generation) or ModelConfig.read(folder).eos_tokens


def read_tokenizer(file: Path, vocabulary_size: int) -> str:
    """The tokenizer's JSON text. Raises OSError or ValueError."""
    try:
        if file.name == "tekken.json":
            tokenizer = read_tekken(file).to_tokenizer()
        elif file.suffix == ".model":
            tokenizer = read_tiktoken(file, read_optional_json(_settings_file(file))).to_tokenizer()
        else:
            tokenizer = json.loads(text := file.read_text("utf-8-sig"))
            is_changed = repair_pattern(tokenizer) | _truncate(tokenizer, vocabulary_size)
            return json.dumps(tokenizer) if is_changed else text
        _truncate(tokenizer, vocabulary_size)
        return json.dumps(tokenizer)
    except json.JSONDecodeError as error:
        raise ValueError(f"it is not valid JSON: {error}") from None
    except (AttributeError, LookupError, TypeError, RecursionError) as error:
        raise ValueError(f"it does not have the fields of a tokenizer ({error})") from None


def needs_conversion(folder: Path, names: Collection[str] | None = None) -> bool:
    """Whether vLLM must be given `save_tokenizer`'s copy. It sees `names`, or else the whole folder.

    Its grammars refuse Kimi's own class, and Mistral's tokenizers from before Tekken. Through transformers,
    it would split a tiktoken file's text by Llama's pattern, keep a wrong pattern in Tekken's
    `tokenizer.json`, and find no end in a `tekken.json`.
    """
    if not (file := find_vocabulary(folder)):
        return False
    names = [it.name for it in folder.iterdir()] if names is None else names
    if fnmatch.filter(names, "consolidated*.safetensors"):
        if "tekken.json" in names:
            return False  # It then uses Mistral's own library, which the weights in that format may need.
        if fnmatch.filter(names, "tokenizer.model.v*"):
            return True
    return file.name != "tokenizer.json" or repair_pattern(read_json(file))


def save_tokenizer(folder: Path, target: Path) -> None:
    """Writes a model's vocabulary as Tercet reads it, for transformers without the repository's code."""
    file = require_vocabulary(folder, str(folder))
    try:
        text = read_tokenizer(file, ModelConfig.read(folder).vocabulary_size)
    except (OSError, ValueError) as error:
        raise UnsupportedModelError(f"cannot read the tokenizer {file}: {error}") from None
    # transformers would give a new id to a named token that the vocabulary lacks.
    known = {token["content"] for token in json.loads(text)["added_tokens"]}
    named = {name: it for name, it in named_tokens(folder).items() if it in known}
    (target / "tokenizer.json").write_text(text, "utf-8")
    (target / _SETTINGS).write_text(json.dumps(named | {"tokenizer_class": "PreTrainedTokenizerFast"}))


def _settings_file(vocabulary: Path) -> Path:
    nested = vocabulary.parent.name == "original" and not (vocabulary.parent / "config.json").is_file()
    return vocabulary.parents[nested] / _SETTINGS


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
