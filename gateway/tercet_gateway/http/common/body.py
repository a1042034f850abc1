"""Reads a JSON body within limits and parses it. Errors and warnings name the field that they are about."""

import asyncio
import codecs
import json
import zlib
from collections.abc import Container, Hashable, Sequence
from functools import cache
from itertools import islice
from typing import Annotated, Any, TypeVar, cast

import pydantic_core
from aiohttp import web
from aiohttp.http import HttpProcessingError
from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError, create_model, model_validator

from tercet_gateway.http.common.state import CONTEXT
from tercet_gateway.tenants.admission import QueueSize
from tercet_gateway.types.errors import RequestError, invalid, quoted, unsupported

MAX_BODY_BYTES = 16 << 20
MAX_BRACKETS = MAX_COLONS = 250_000
MAX_COMMAS = 1_250_000
"""These bound the memory that parsing takes. Strings count too, since a call's arguments are parsed again."""
MAX_DEPTH = 200
"""The JSON parser's own limit."""
UPLOAD_SECONDS = 120.0
_MAX_WARNINGS = 16
_MAX_HEADER_CHARACTERS = 2000
_SMALL_BYTES = 16 << 10
_BYTES_PER_TOKEN = 16
"""A body takes memory even if little of it is prompt. Real prompts have fewer bytes to a token."""
_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS

Model = TypeVar("Model", bound="StrictModel")
Value = TypeVar("Value")
Json = dict[str, Any]
NeutralValues = dict[str, tuple[object, ...]]

dumps = json.JSONEncoder(separators=(",", ":")).encode


class StrictModel(BaseModel):
    """A JSON object in which null means absent, and an unknown field is an error."""

    model_config = ConfigDict(strict=True, extra="forbid", frozen=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, value: Any) -> Any:
        if not isinstance(value, dict):
            raise ValueError("must be an object")
        return {key: item for key, item in value.items() if item is not None}


class LenientModel(StrictModel):
    """A JSON object whose unknown fields are ignored, since SDKs add some to replies sent back as history."""

    model_config = ConfigDict(extra="ignore")


class WarningModel(StrictModel):
    """A JSON object in which an unknown field is only a warning, since clients add fields of their own."""

    model_config = ConfigDict(extra="allow")

    def warn_of_unknown(self, param: str, warnings: list[str], known: Container[str] = ()) -> None:
        """Warns once for each name, since a client that adds a field adds it to every message or tool."""
        for name in islice((it for it in self.model_extra or () if it not in known), _MAX_WARNINGS):
            if len(warnings) >= _MAX_WARNINGS:
                return
            warning = f"the field {quoted(name)} is not known, and is ignored"
            if not any(it.endswith(warning) for it in warnings):
                warnings.append(f"{param}: {warning}")


def _as_integer(value: object) -> object:
    """Some clients' languages write every number with a fraction."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


Integer = Annotated[int, BeforeValidator(_as_integer)]


async def read_body(request: web.Request, limit: int = MAX_BODY_BYTES) -> bytearray:
    """Returns the decompressed body. A large one counts against the admission queue as it arrives."""
    body, sent, context, inflater = bytearray(), 0, request[CONTEXT], _inflater(request)
    try:
        async with asyncio.timeout(UPLOAD_SECONDS):
            while max(request.content_length or sent, len(body)) <= limit:
                if not (chunk := await request.content.readany()):
                    if inflater and (inflater.unused_data or not inflater.eof):
                        raise zlib.error
                    return _check_complexity(body)
                sent += len(chunk)
                body += inflater.decompress(chunk, limit + 1 - len(body)) if inflater else chunk
                if _SMALL_BYTES < len(body) <= limit:
                    context.reserve(QueueSize(1, len(body) // _BYTES_PER_TOKEN))
    except TimeoutError:
        raise RequestError(408, "request_timeout", f"the body took over {UPLOAD_SECONDS:g} s") from None
    except (web.RequestPayloadError, HttpProcessingError, zlib.error):
        message = "the body is not in the encoding that its headers name"
        raise RequestError(400, "invalid_json", message) from None
    raise RequestError(413, "request_too_large", f"the body is over {limit >> 20} MiB")


def _inflater(request: web.Request) -> "zlib._Decompress | None":
    encoding = request.headers.get("Content-Encoding", "").lower()
    if encoding in ("br", "zstd", "compress"):
        raise RequestError(400, "invalid_json", f"a body in {encoding} cannot be read; use gzip or deflate")
    return zlib.decompressobj(_GZIP_OR_ZLIB) if encoding in ("gzip", "x-gzip", "deflate") else None


def _check_complexity(body: bytearray) -> bytearray:
    for signs, limit in ((b"[{", MAX_BRACKETS), (b":", MAX_COLONS), (b",", MAX_COMMAS)):
        if len(body) > limit and sum(map(body.count, signs)) > limit:
            what = " and ".join(signs.decode())
            raise RequestError(413, "request_too_large", f"the body has over {limit:,} of the signs {what}")
    return body


async def read_object(request: web.Request) -> dict[str, Any]:
    body = await read_body(request)
    try:
        value = pydantic_core.from_json(body.removeprefix(codecs.BOM_UTF8), allow_inf_nan=False)
    except ValueError as error:
        deep = "recursion limit" in str(error)
        reason = f"is nested over {MAX_DEPTH} levels deep" if deep else f"is not valid JSON: {error}"
        raise RequestError(400, "invalid_json", f"the body {reason}") from None
    if not isinstance(value, dict):
        raise RequestError(400, "invalid_json", "the body must be a JSON object")
    return value


def parse_body(model: type[Model], fields: Json, ignored: Container[str], neutral: NeutralValues) -> Model:
    """Drops the `ignored` fields. One in `neutral` is refused unless it has one of those values."""
    kept, known = {}, len(model.model_fields)
    for name, value in fields.items():
        if value is None or name in ignored:
            continue
        if name not in neutral:
            kept[name] = value
            if len(kept) > known:
                break  # At least one field is unknown, and there could be millions more.
        elif value not in neutral[name]:
            allowed = "".join(f", or send {json.dumps(option)}" for option in neutral[name][:1])
            raise unsupported(f"{name} is not supported; leave it out{allowed}", name)
    return parse(model, kept)


def parse_field(name: str, kind: type[Value], fields: object, within: str, default: object = ...) -> Value:
    """Reads one field of an object, with the same errors as `parse`."""
    model = _one_field_model(name, cast(Hashable, kind), default)
    return cast(Value, getattr(parse(model, fields, within), name))


@cache
def _one_field_model(name: str, kind: object, default: object) -> type[LenientModel]:
    field: Json = {name: (kind, default)}
    return create_model(name, __base__=LenientModel, **field)


def parse(model: type[Model], fields: object, within: str = "") -> Model:
    """Raises RequestError for the first invalid field. `within` is the path of `fields` in the request."""
    try:
        return model.model_validate(fields)
    except ValidationError as error:
        first = error.errors(include_url=False, include_input=False)[0]
    path = "".join(f"[{part}]" if isinstance(part, int) else f".{part[:80]}" for part in first["loc"])
    param = (within + path).removeprefix(".")
    if first["type"] == "missing":
        raise RequestError(400, "missing_required_parameter", f"{param} is required", param)
    if first["type"] == "extra_forbidden":
        raise RequestError(400, "unknown_parameter", f"the parameter {quoted(param)} is not known", param)
    reason = first["msg"].removeprefix("Value error, ")
    raise invalid(f"{param}: {reason[0].lower()}{reason[1:]}", param)


def warn_once(warnings: list[str], warning: str) -> None:
    if warning not in warnings:
        warnings.append(warning)


def warning_headers(warnings: Sequence[str]) -> dict[str, str]:
    text = "; ".join(warnings).encode("unicode_escape").decode()
    return {"X-Tercet-Warning": text[:_MAX_HEADER_CHARACTERS]} if text else {}
