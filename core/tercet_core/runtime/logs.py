"""Logging for every role: one line per record on standard error, as JSON unless that is a terminal."""

import json
import logging
import os
import sys
from datetime import UTC, datetime
from typing import Any

from tercet_core.errors import TercetError
from tercet_core.runtime.tracing import Fields, current_trace

LEVEL_VARIABLE = "TERCET_LOG_LEVEL"
FORMAT_VARIABLE = "TERCET_LOG_FORMAT"
_PACKAGES = ("tercet", "tercet_core", "tercet_gateway", "tercet_operator", "tercet_tools", "tercet_workers")


class JsonFormatter(logging.Formatter):
    """Formats a log record as one JSON object."""

    def __init__(self, role: str) -> None:
        super().__init__()
        self._role = role

    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "role": self._role,
            "logger": record.name,
            "message": record.getMessage(),
            **_fields(record),
        }
        if record.exc_info:
            entry["exception"] = self.formatException(record.exc_info)
        return json.dumps(entry)


class TextFormatter(logging.Formatter):
    """Formats a log record for a terminal. It escapes control characters, so a client cannot forge a line."""

    def __init__(self, role: str) -> None:
        super().__init__(f"%(asctime)s {role} %(levelname)s %(message)s", "%H:%M:%S")

    def formatMessage(self, record: logging.LogRecord) -> str:
        pairs = (f"{name}={_word(value)}" for name, value in _fields(record).items())
        return printable(" ".join([super().formatMessage(record), *pairs]))

    def formatException(self, ei: Any) -> str:
        return "\n".join(f"  {printable(line)}" for line in super().formatException(ei).split("\n"))


def printable(text: str) -> str:
    """Escapes control characters, which a terminal would obey."""
    if text.isprintable():
        return text
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text)


def _word(value: object) -> str:
    text = str(value)
    return text if text and " " not in text and '"' not in text else json.dumps(text)


def _fields(record: logging.LogRecord) -> Fields:
    request_id = current_trace.get().request_id
    return ({"request_id": request_id} if request_id else {}) | getattr(record, "fields", {})


def configure_logging(role: str) -> None:
    """Sets Tercet's loggers to `TERCET_LOG_LEVEL`. Usage records are always logged, since billing needs them.

    Libraries log only warnings, because their debug output holds headers, Secrets and tools' arguments.
    """
    name = os.environ.get(LEVEL_VARIABLE) or "info"
    level = logging.getLevelNamesMapping().get(name.upper())
    if level is None:
        raise TercetError(f"{LEVEL_VARIABLE} is {name!r}; use debug, info, warning or error")
    handler = logging.StreamHandler()
    style = os.environ.get(FORMAT_VARIABLE, "text" if sys.stderr.isatty() else "json")
    handler.setFormatter(TextFormatter(role) if style == "text" else JsonFormatter(role))
    logging.basicConfig(level=max(level, logging.WARNING), handlers=[handler], force=True)
    for package in _PACKAGES:
        logging.getLogger(package).setLevel(level)
    logging.getLogger("tercet_gateway.usage").setLevel(logging.INFO)
