"""Images on vLLM, whose completions route takes none.

Its token-in, token-out route takes the prompt's token ids with the images beside them, and expands the
placeholders itself. So the gateway's own prompt is used, and no client's text is tokenised again. That route
spells the same things differently, so a completion's body and chunks are translated here.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from tercet_gateway.types.images import Image, without_padding

Json = Mapping[str, Any]

GENERATE_PATH = "/inference/v1/generate"
RENDER_PATH = "/v1/chat/completions/render"
_TOP_LEVEL = ("model", "cache_salt", "priority", "stream", "stream_options", "kv_transfer_params")
_NOT_SAMPLING = {*_TOP_LEVEL, "prompt", "images", "echo", "return_token_ids", "return_tokens_as_token_ids"}


def generate_body(completion: Json) -> Json:
    """`completion` is the body of a completion, with the prompt's `images` added."""
    images: Sequence[Image] = completion["images"]
    return {name: completion[name] for name in _TOP_LEVEL if name in completion} | {
        "token_ids": without_padding(completion["prompt"]),
        # vLLM keys its caches of pixels, embeddings and KV by the uuid.
        "content_parts": [
            {"type": "image_url", "url": it.data_url, "uuid": it.digest.hex()} for it in images
        ],
        "sampling_params": {name: value for name, value in completion.items() if name not in _NOT_SAMPLING},
    }


def completion_chunk(chunk: Json) -> Json:
    for choice in chunk["choices"]:
        if scores := choice.get("logprobs"):
            rows = scores["content"] or ()
            choice["logprobs"] = {
                "token_logprobs": [row["logprob"] for row in rows],
                "top_logprobs": [
                    {f"token_id:{it['token_id']}": it["logprob"] for it in row["top_logprobs"]}
                    for row in rows
                ],
            }
    return chunk


def render_body(model: str, image: Image) -> Json:
    """Asks only for the layout of a message that is one image. It runs no model."""
    part = {"type": "image_url", "image_url": {"url": image.data_url}, "uuid": image.digest.hex()}
    messages = [{"role": "user", "content": [part]}]
    return {"model": model, "messages": messages, "max_tokens": 1, "mm_payload": "none"}


def read_token_count(rendered: Json) -> int:
    ((placeholder,),) = rendered["features"]["mm_placeholders"].values()
    return int(placeholder["length"])
