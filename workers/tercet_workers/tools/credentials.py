"""The servers' secrets: taking them from the environment, and keeping them out of what leaves the worker."""

import json
import logging
import re
from collections.abc import Iterable, Mapping
from typing import Any

from tercet_core.errors import TercetError
from tercet_core.settings import McpServerSettings, Value

HIDDEN = "[secret]"
_TELLING = 8
"""A shorter value, such as a port or a user's name, would match innocent parts of a result."""


class Credentials:
    def __init__(self, servers: Iterable[McpServerSettings], environment: Mapping[str, str]) -> None:
        names = [it.variable for server in servers for it in (*server.headers.values(), *server.env.values())]
        self._values = {name: environment[name] for name in names if name and name in environment}
        secrets = {value.strip() for value in self._values.values()}
        # A Secret may hold "Bearer TOKEN" or several lines, and a message only a part.
        secrets |= {word for secret in secrets for word in secret.split() if len(word) >= _TELLING}
        self._all = _pattern(secrets - {""})
        self._telling = _pattern({secret for secret in secrets if len(secret) >= _TELLING})

    def resolve(self, values: Mapping[str, Value]) -> dict[str, str]:
        for name, value in values.items():
            if value.variable and value.variable not in self._values:
                raise TercetError(f"the secret for {name} is missing: {value.variable} is not set")
        return {name: it.text + self._values.get(it.variable or "", "") for name, it in values.items()}

    def hide(self, message: str) -> str:
        return self._all.sub(HIDDEN, message) if self._all else message

    def hide_within(self, data: Any) -> Any:
        """In the strings of a JSON value."""
        if self._telling is None:
            return data
        if isinstance(data, dict):
            return {key: self.hide_within(item) for key, item in data.items()}
        if isinstance(data, list):
            return [self.hide_within(item) for item in data]
        return self._telling.sub(HIDDEN, data) if isinstance(data, str) else data

    def hide_from_log(self, record: logging.LogRecord) -> bool:
        """A filter for handlers, since libraries log what servers send."""
        message = record.getMessage()
        if record.exc_info:
            message += "\n" + logging.Formatter().formatException(record.exc_info)
        record.msg, record.args, record.exc_info, record.exc_text = self.hide(message), None, None, None
        return True


def _pattern(secrets: set[str]) -> re.Pattern[str] | None:
    forms = {form for it in secrets for form in (it, repr(it)[1:-1], json.dumps(it)[1:-1])}
    return re.compile("|".join(map(re.escape, sorted(forms, key=len, reverse=True)))) if forms else None
