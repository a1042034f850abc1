"""The handler of `/v1/embeddings`."""

import asyncio
import struct
from base64 import b64encode
from typing import Annotated, Literal

from aiohttp import web
from pydantic import Field

from tercet_gateway.http.common.body import Integer, StrictModel, dumps, parse_body, read_object
from tercet_gateway.http.common.prompts import prompts_validator
from tercet_gateway.http.common.state import CONTEXT, GATEWAY, TENANT
from tercet_gateway.serving.embedding import EmbeddingRequest
from tercet_gateway.text.model import Prompt

MAX_INPUTS = 2048


class _EmbeddingBody(StrictModel):
    """The body of `/v1/embeddings`."""

    model: str
    input: Annotated[list[Prompt], prompts_validator(MAX_INPUTS)]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Integer | None = Field(None, ge=1, lt=2**31)


async def create_embeddings(request: web.Request) -> web.StreamResponse:
    """The reply can be a hundred megabytes of text, so it is written a vector at a time."""
    gateway, body = request.app[GATEWAY], parse_body(_EmbeddingBody, await read_object(request), {"user"}, {})
    flex = request[TENANT] in gateway.settings.flex_tenants
    embedding = EmbeddingRequest(body.model, body.input, body.dimensions, flex)
    vectors, tokens = await gateway.embed(embedding, request[CONTEXT])
    head = {"object": "list", "model": body.model, "usage": {"prompt_tokens": tokens, "total_tokens": tokens}}
    response = web.StreamResponse(headers={"Content-Type": "application/json"})
    await response.prepare(request)
    before = f'{dumps(head)[:-1]},"data":['
    for index, vector in enumerate(vectors):
        item = {"object": "embedding", "index": index, "embedding": _encode(vector, body.encoding_format)}
        await response.write(f"{before}{dumps(item)}".encode())
        await asyncio.sleep(0)
        before = ","
    await response.write_eof(b"]}")
    return response


def _encode(vector: bytes, form: str) -> object:
    return b64encode(vector).decode() if form == "base64" else struct.unpack(f"<{len(vector) // 4}f", vector)
