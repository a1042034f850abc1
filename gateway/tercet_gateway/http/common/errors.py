"""Writes a failure as OpenAI's error object, as Anthropic's or as JSON-RPC's."""

import logging

from aiohttp import web

from tercet_gateway.http.common.body import Json, dumps
from tercet_gateway.http.common.state import CONTEXT, GATEWAY, REQUEST_ID
from tercet_gateway.types.errors import ContextLengthError, RequestError, internal, quoted

log = logging.getLogger(__name__)

MCP_PATH = "/mcp"
_ANTHROPIC_KINDS = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    429: "rate_limit_error",
    503: "overloaded_error",
}
_ANTHROPIC_OVERLOADED = 529
"""Anthropic's SDKs choose an error's class by its status, and this is the one of `overloaded_error`."""


def is_anthropic_client(request: web.Request) -> bool:
    return request.path.startswith("/v1/messages") or "anthropic-version" in request.headers


def record_error(request: web.Request, failure: Exception) -> RequestError:
    """Returns the error for the client. Call it once for each failure: it counts it, and logs a bug."""
    match failure:
        case RequestError():
            error = failure
        case web.HTTPNotFound():
            error = RequestError(404, "unknown_url", f"there is no {quoted(request.path)}; try /v1/models")
        case web.HTTPMethodNotAllowed():
            allowed = " or ".join(sorted(failure.allowed_methods))
            error = RequestError(405, "method_not_allowed", f"{quoted(request.path)} takes {allowed}")
        case _:
            fields = {"request_id": request[REQUEST_ID]} if REQUEST_ID in request else {}
            log.error("a request failed", exc_info=failure, extra={"fields": fields})
            error = internal()
    request.app[GATEWAY].metrics.errors.labels(error.code).inc()
    if CONTEXT in request:
        request[CONTEXT].usage.error = error.code
    return error


def error_response(request: web.Request, error: RequestError, failure: Exception) -> web.Response:
    if is_anthropic_client(request):
        status = _ANTHROPIC_OVERLOADED if error.status == 503 else error.status
        response = web.json_response(anthropic_error(error, request), status=status)
    else:
        response = web.json_response(openai_error(error), status=error.status)
    if request.path == MCP_PATH:  # The JSON-RPC code is the HTTP status, which MCP clients do not pass on.
        details = {"code": error.status, "message": str(error), "data": {"code": error.code}}
        response.text = dumps({"jsonrpc": "2.0", "id": None, "error": details})
    if error.status == 401:
        response.headers["WWW-Authenticate"] = "Bearer"
    if error.status in (429, 503):
        response.headers["Retry-After"] = str(error.retry_seconds)
    if error.code == "worker_failed":
        # The official clients would repeat it, though it may be what brings workers down.
        response.headers["X-Should-Retry"] = "false"
    if isinstance(failure, web.HTTPMethodNotAllowed):
        response.headers["Allow"] = failure.headers["Allow"]
    if error.code == "shutting_down":
        response.force_close()
    return response


def openai_error(error: RequestError) -> Json:
    kind = "rate_limit_error" if error.status == 429 else "invalid_request_error"
    kind = "server_error" if error.status >= 500 else kind
    return {"error": {"message": str(error), "type": kind, "param": error.param, "code": error.code}}


def anthropic_error(error: RequestError, request: web.Request) -> Json:
    kind = _ANTHROPIC_KINDS.get(error.status, "api_error" if error.status >= 500 else "invalid_request_error")
    message = str(error)
    # Claude Code compacts its history when it sees these words, and takes from the numbers by how much.
    if isinstance(error, ContextLengthError):
        message = f"{error.prompt_tokens} tokens > {error.limit - 1} maximum"
    if error.code == "context_length_exceeded":
        message = f"prompt is too long: {message}"
    details = {"error_code": error.code}
    fields = {"type": kind, "message": message, "param": error.param, "code": error.code, "details": details}
    return {"type": "error", "error": fields, "request_id": request.get(REQUEST_ID)}
