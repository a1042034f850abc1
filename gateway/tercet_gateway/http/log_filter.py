"""Keeps what a client sent out of aiohttp's log."""

import logging

from aiohttp import web
from aiohttp.http import HttpProcessingError


def redact_malformed_request(record: logging.LogRecord) -> bool:
    """aiohttp quotes the line of a request that it cannot parse, which may hold a key or a prompt."""
    error = record.exc_info[1] if record.exc_info else None
    if isinstance(error, HttpProcessingError | web.RequestPayloadError):
        record.msg, record.args, record.exc_info = (
            "a client sent malformed HTTP (%s)",
            (type(error).__name__,),
            None,
        )
    return True
