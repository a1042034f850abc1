"""The handlers of `/tokenize`, `/detokenize` and `/tokenizer_info`, which have vLLM's forms."""

from collections.abc import Sequence
from dataclasses import replace

from aiohttp import web
from pydantic import Field

from tercet_gateway.http.common.body import Json, StrictModel, dumps, parse_body, read_object, warning_headers
from tercet_gateway.http.common.state import GATEWAY, TENANT
from tercet_gateway.http.completions.request import ChatBody, parse_request
from tercet_gateway.serving.model_registry import ResolvedModel
from tercet_gateway.serving.preprocessing import preprocess
from tercet_gateway.text.threads import run_in_thread
from tercet_gateway.types.errors import RequestError, invalid, too_long, unsupported
from tercet_gateway.types.images import without_padding

MAX_TOKENS = 1 << 17
"""Or the model's context, if that is longer. Clients count a text that does not fit, in order to cut it."""


class _Options(StrictModel):
    """The fields of `/tokenize` that are not those of a chat completion."""

    prompt: str | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool = False


class _DetokenizeBody(StrictModel):
    """The body of `/detokenize`, without `model`."""

    tokens: list[int] = Field(fail_fast=True)


async def tokenize(request: web.Request) -> web.Response:
    fields, warnings = await read_object(request), list[str]()
    model = await _find_model(request, fields.pop("model", None))
    if fields.get("messages") is None:
        options = parse_body(_Options, fields, (), {})
        tokens = await run_in_thread(lambda: _prompt_tokens(options, model))
    else:
        options = parse_body(
            _Options, {name: fields.pop(name, None) for name in _Options.model_fields}, (), {}
        )
        tokens = await _chat_tokens(request, options, fields, model, warnings)

    def reply() -> str:
        ids = without_padding(tokens)  # An image is one placeholder here, but counts in full.
        names = list(map(model.text.tokenizer.name, ids)) if options.return_token_strs else None
        counts = {"count": len(tokens), "max_model_len": model.context}
        return dumps({**counts, "tokens": ids, "token_strs": names})

    return web.json_response(text=await run_in_thread(reply), headers=warning_headers(warnings))


async def detokenize(request: web.Request) -> web.Response:
    fields = await read_object(request)
    model = await _find_model(request, fields.pop("model", None))
    if isinstance(given := fields.get("tokens"), list) and len(given) > _limit(model):
        raise _overlong(model, "tokens")

    def reply() -> str:
        tokens = parse_body(_DetokenizeBody, fields, (), {}).tokens
        model.text.check_token_ids(tokens, "tokens")
        return dumps({"prompt": model.text.tokenizer.decode(tokens)})

    return web.json_response(text=await run_in_thread(reply))


async def tokenizer_info(request: web.Request) -> web.Response:
    """Clients take `eos_token` to be present, even if it is null."""
    text = (await _find_model(request, request.query.get("model"))).text
    return web.json_response({"eos_token": None, **text.special_tokens, "chat_template": text.chat_template})


async def _find_model(request: web.Request, name: object) -> ResolvedModel:
    gateway = request.app[GATEWAY]
    bases = [model.name for model in gateway.settings.models if not model.adapter]
    if name is None and len(bases) == 1:
        (name,) = bases
    if name is None:
        message = "model is required, since this pool has several"
        raise RequestError(400, "missing_required_parameter", message, "model")
    if not isinstance(name, str):
        raise invalid("model: input should be a valid string", "model")
    return await gateway.models.find(name)


def _prompt_tokens(options: _Options, model: ResolvedModel) -> Sequence[int]:
    if options.prompt is None:
        raise RequestError(400, "missing_required_parameter", "prompt or messages is required", "prompt")
    tokenizer, limit = model.text.tokenizer, _limit(model)
    encode = tokenizer.encode_chat if options.add_special_tokens is False else tokenizer.encode_prompt
    if tokenizer.surely_exceeds(options.prompt, limit) or len(tokens := encode(options.prompt)) > limit:
        raise _overlong(model, "prompt")
    return tokens


async def _chat_tokens(
    request: web.Request, options: _Options, fields: Json, model: ResolvedModel, warnings: list[str]
) -> Sequence[int]:
    """The very prompt that `/v1/chat/completions` would give the model."""
    if options.prompt is not None:
        raise invalid("send prompt or messages, not both", "prompt")
    if options.add_special_tokens:
        message = "add_special_tokens cannot be used with messages: the chat template writes those tokens"
        raise unsupported(message, "add_special_tokens")
    inference = parse_request(ChatBody, fields | {"model": model.name}).to_request(warnings)
    inference = await request.app[GATEWAY].images.resolve(inference, request[TENANT])
    room = _limit(model) + inference.min_output_tokens
    try:
        prepared = await preprocess(inference, replace(model, context=room, flex_context=room))
    except RequestError as error:
        raise _overlong(model, "messages") if error.code == "context_length_exceeded" else error from None
    warnings += prepared.warnings
    return prepared.engine_requests[0].prompt


def _limit(model: ResolvedModel) -> int:
    return max(MAX_TOKENS, model.flex_context)


def _overlong(model: ResolvedModel, param: str) -> RequestError:
    return too_long(f"{param}: at most {_limit(model):,} tokens are converted at a time", param)
