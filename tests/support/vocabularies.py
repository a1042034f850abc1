"""Writes small vocabularies in Mistral's and Kimi's forms."""

import base64
import json

PATTERN = r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
TOKENS = [bytes([byte]) for byte in range(256)] + [b"th", b"the", b" the", b"12", b"123", b"1234", b'{"']
TEKKEN_CONTROLS = 24
KIMI_CONTROLS = {
    "[BOS]": True,
    "[EOS]": True,
    "<|im_end|>": True,
    "<|tool_call_begin|>": False,
    "<think>": False,
}
"""Each with its flag `special`."""


def write_tekken(folder, tokens=TOKENS, **fields):
    """Like Mistral's files, it lists more tokens than the model has."""
    config = {
        "pattern": PATTERN,
        "default_vocab_size": TEKKEN_CONTROLS + len(tokens),
        "default_num_special_tokens": TEKKEN_CONTROLS,
        "version": "v3",
    }
    listed = enumerate([*tokens, b"unused"])
    vocab = [{"rank": rank, "token_bytes": base64.b64encode(token).decode()} for rank, token in listed]
    (file := folder / "tekken.json").write_text(json.dumps({"config": config, "vocab": vocab} | fields))
    return file


def write_kimi(folder, tokens=TOKENS, **settings):
    lines = (f"{base64.b64encode(token).decode()} {rank}\n" for rank, token in enumerate(tokens))
    (file := folder / "tiktoken.model").write_text("".join(lines))
    added = {
        number: {"content": text, "special": special}
        for number, (text, special) in enumerate(KIMI_CONTROLS.items(), len(tokens))
    }
    own = {
        "added_tokens_decoder": added,
        "auto_map": {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]},
        "tokenizer_class": "TikTokenTokenizer",
        "bos_token": "[BOS]",
        "eos_token": "[EOS]",
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(own | settings))
    return file
