"""Request errors, independent of the HTTP API that reports them."""


class RequestError(Exception):
    """A failed request. `code` is from a fixed set, since it labels a metric. `param` is the faulty field."""

    retry_seconds = 1

    def __init__(self, status: int, code: str, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.param = param


class ContextLengthError(RequestError):
    """A prompt leaves too little of the model's context for the output. Both numbers are in tokens."""

    def __init__(self, limit: int, prompt_tokens: int, detail: str, param: str) -> None:
        message = f"this model's maximum context length is {limit} tokens, but the prompt has {prompt_tokens}"
        super().__init__(400, "context_length_exceeded", f"{message} and {detail}", param)
        self.limit = limit
        self.prompt_tokens = prompt_tokens


def invalid(message: str, param: str | None = None) -> RequestError:
    return RequestError(400, "invalid_value", message, param)


def unsupported(message: str, param: str) -> RequestError:
    return RequestError(400, "unsupported_parameter", message, param)


def too_long(message: str, param: str | None = None) -> RequestError:
    return RequestError(400, "context_length_exceeded", message, param)


def too_many(code: str, message: str, retry_seconds: int) -> RequestError:
    error = RequestError(429, code, f"{message}; try again in {retry_seconds} s")
    error.retry_seconds = retry_seconds
    return error


def shutting_down() -> RequestError:
    return RequestError(503, "shutting_down", "this gateway is shutting down; send the request again")


def internal() -> RequestError:
    return RequestError(500, "internal_error", "the gateway failed; its log has the cause")


def quoted(text: str) -> str:
    """A client's text, short enough to put in a message."""
    return repr(text if len(text) <= 80 else text[:80] + "...")
