"""Reading a JSON body into a model, with errors that name the field at fault."""

import codecs
import json
from collections.abc import Container, Mapping
from typing import Annotated, Any, TypeVar

import pydantic_core
from aiohttp import web
from aiohttp.http import HttpProcessingError
from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError, model_validator

from tercet_gateway.errors import RequestError, invalid, quoted, unsupported

MAX_BODY_BYTES = 16 << 20

B = TypeVar("B", bound="Body")


class Body(BaseModel):
    """A JSON object in which null means absent, and an unknown field is an error."""

    model_config = ConfigDict(strict=True, extra="forbid", frozen=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, value: Any) -> Any:
        if not isinstance(value, dict):
            raise ValueError("must be an object")
        return {key: item for key, item in value.items() if item is not None}


class Lenient(Body):
    """Clients send replies back as history, with whatever fields their SDK added."""

    model_config = ConfigDict(extra="ignore")


def _whole(value: object) -> object:
    """Some clients' languages write every number with a fraction."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


Whole = Annotated[int, BeforeValidator(_whole)]


async def read_object(request: web.Request) -> dict[str, Any]:
    try:
        if (request.content_length or 0) > MAX_BODY_BYTES:
            raise web.HTTPRequestEntityTooLarge(MAX_BODY_BYTES, request.content_length or 0)
        value = pydantic_core.from_json(
            (await request.read()).removeprefix(codecs.BOM_UTF8), allow_inf_nan=False
        )
    except web.HTTPRequestEntityTooLarge:
        raise RequestError(413, "request_too_large", f"the body is over {MAX_BODY_BYTES >> 20} MiB") from None
    except (web.RequestPayloadError, HttpProcessingError):
        raise RequestError(
            400, "invalid_json", "the body is not in the encoding that its headers name"
        ) from None
    except ValueError as error:
        raise RequestError(400, "invalid_json", f"the body is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise RequestError(400, "invalid_json", "the body must be a JSON object")
    return value


def parse_known(
    model: type[B],
    fields: dict[str, Any],
    without_effect: Container[str],
    neutral_values: Mapping[str, tuple[object, ...]],
) -> B:
    """A parameter in `neutral_values` is not supported, but may have a value that asks for nothing."""
    kept, known = {}, len(model.model_fields)
    for name, value in fields.items():
        if value is None or name in without_effect:
            continue
        if name not in neutral_values:
            kept[name] = value
            if len(kept) > known:
                break  # One is unknown already, and there could be millions more.
        elif value not in neutral_values[name]:
            allowed = "".join(f", or send {json.dumps(option)}" for option in neutral_values[name][:1])
            raise unsupported(f"{name} is not supported; leave it out{allowed}", name)
    return parse(model, kept)


def parse(model: type[B], fields: object, within: str = "") -> B:
    """`within` is the parameter that holds these fields."""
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
