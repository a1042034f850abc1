"""Failures in Anthropic's envelope, and who gets them so."""

import re

from aiohttp import web

from tercet_gateway.errors import RequestError

_KINDS = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    429: "rate_limit_error",
    503: "overloaded_error",
}
_LENGTHS = re.compile(r"context length is (\d+) tokens, but the prompt has (\d+) and")


def speaks_anthropic(request: web.Request) -> bool:
    return request.path.startswith("/v1/messages") or "anthropic-version" in request.headers


def error_envelope(error: RequestError) -> dict[str, object]:
    kind = _KINDS.get(error.status, "api_error" if error.status >= 500 else "invalid_request_error")
    message = _too_long(str(error)) if error.code == "context_length_exceeded" else str(error)
    details = {"type": kind, "message": message, "param": error.param, "code": error.code}
    return {"type": "error", "error": details}


def _too_long(message: str) -> str:
    """Claude Code compacts its history on these words, and reads from the numbers how much must go."""
    if lengths := _LENGTHS.search(message):
        return f"prompt is too long: {lengths[2]} tokens > {int(lengths[1]) - 1} maximum"
    return f"prompt is too long: {message}"
