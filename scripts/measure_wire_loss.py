"""How much a wire format changes a model's predictions.

transformers reads a prompt in f32. Its KV goes through the wire format, and the text that follows is then
scored against the same text after untouched KV. The text is the Python language reference, which every
installation has.
"""

import argparse
from pydoc_data.topics import topics
from typing import Any

import numpy as np
import torch
import transformers
from numpy.typing import NDArray

from tercet_proto.encodings import convert_page, decode_page, encode_page
from tercet_proto.keys import PAGE_TOKENS
from tercet_proto.kv_spec import KvSpec, PageFormat

PROMPT_TOKENS, SCORED_TOKENS = 512, 128
WIRES: tuple[PageFormat, ...] = ("bf16", "int8")

Kv = NDArray[np.float32]
"""[layer][key, value][KV head][token][dimension]"""


def through(wire: PageFormat, kv: Kv) -> Kv:
    """The KV after it has gone from one bf16 cache to another in the format `wire`."""
    shape = KvSpec.dense(kv.shape[0], kv.shape[2], kv.shape[4])
    pages = []
    for page in np.split(kv, kv.shape[3] // PAGE_TOKENS, axis=3):
        sent = convert_page(encode_page(page, "bf16", shape), "bf16", wire, shape)
        pages.append(decode_page(convert_page(sent, wire, "bf16", shape), "bf16", shape).reshape(page.shape))
    return np.concatenate(pages, axis=3)


def logprobs(model: Any, kv: Kv, tokens: list[int]) -> torch.Tensor:
    cache = transformers.DynamicCache()
    for number, (keys, values) in enumerate(torch.from_numpy(kv)):
        cache.update(keys[None], values[None], number)
    logits: torch.Tensor = model(torch.tensor([tokens]), cache=cache).logits[0]
    return logits.double().log_softmax(-1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--passages", type=int, default=12)
    arguments = parser.parse_args()
    torch.set_grad_enabled(False)
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(arguments.model)
    length = PROMPT_TOKENS + SCORED_TOKENS
    texts = [tokenizer.encode(text, truncation=True, max_length=length) for _, text in sorted(topics.items())]
    passages = [tokens for tokens in texts if len(tokens) == length][: arguments.passages]
    divergences: dict[str, list[float]] = {name: [] for name in WIRES}
    agreements: dict[str, list[bool]] = {name: [] for name in WIRES}
    for tokens in passages:
        cache = model(torch.tensor([tokens[:PROMPT_TOKENS]]), logits_to_keep=1).cache
        kv = np.array([[layer.keys[0].numpy(), layer.values[0].numpy()] for layer in cache.layers])
        exact = logprobs(model, kv, tokens[PROMPT_TOKENS:])
        for name in WIRES:
            changed = logprobs(model, through(name, kv), tokens[PROMPT_TOKENS:])
            divergences[name] += (exact.exp() * (exact - changed)).sum(-1).tolist()
            agreements[name] += (exact.argmax(-1) == changed.argmax(-1)).tolist()
    print(f"{arguments.model}, {len(passages) * SCORED_TOKENS} positions")
    for name in WIRES:
        print(
            f"{name}: KL mean {np.mean(divergences[name]):.2e}, largest {max(divergences[name]):.2e}; "
            f"top-1 agreement {np.mean(agreements[name]):.2%}"
        )


if __name__ == "__main__":
    main()
