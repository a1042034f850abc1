"""Writes a model's text files around a chat template, with a small tokenizer that has its markers."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, trainers

from templates.reference import BOS, EOS

Markers = Literal["special", "added", "plain"]

_MARKER = re.compile(
    r"\]<\]minimax\[>\[|\]~b\]|\uff5cDSML\uff5c|<\uff5c(?!DSML)[^<>]+\uff5c>|<\|[^<>\s]+>|<\w+\|>|"
    r"</?[\w:|]+>|\[/?[A-Z_]{4,}\]"
)
_ALSO_IN_VOCABULARY = {
    "List of tools: [": ("<|tool_call_start|>", "<|tool_call_end|>"),
    "ipython": ("<|python_tag|>",),
}


def write_model(
    folder: Path, source: str, rendered: str, ends: Sequence[str], words: Sequence[str], markers: Markers
) -> None:
    """Tags around `words`, which are the arguments' keys, are never tokens."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=700, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator([rendered], trainer)
    tokenizer.add_special_tokens([BOS, *ends])
    found = [it for it in _MARKER.findall(source + rendered) if it.strip("</>") not in (*words, "item", "b")]
    found = [] if markers == "plain" else found
    found += [
        token for evidence, tokens in _ALSO_IN_VOCABULARY.items() if evidence in source for token in tokens
    ]
    tokens = [AddedToken(it, normalized=False) for it in dict.fromkeys(found) if it not in (BOS, *ends)]
    (tokenizer.add_special_tokens if markers == "special" else tokenizer.add_tokens)(tokens)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(source)
    config = {
        "vocab_size": tokenizer.get_vocab_size(),
        "max_position_embeddings": 1 << 16,
        "eos_token_id": [tokenizer.token_to_id(it) for it in ends],
    }
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "tokenizer_config.json").write_text(json.dumps({"bos_token": BOS, "eos_token": EOS}))
