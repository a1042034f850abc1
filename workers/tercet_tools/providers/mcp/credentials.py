"""Reads MCP servers' secrets from the environment, and redacts them from all that leaves the worker."""

import json
import logging
import re
from collections.abc import Mapping, Sequence
from typing import Any
from urllib.parse import quote, urlsplit

from mcp.types import CallToolResult

from tercet_core.errors import TercetError
from tercet_core.settings.process import McpServerSettings, McpValue

HIDDEN = "[secret]"
_LONG_SECRET = 8
"""A shorter value, such as a port or a user's name, would match unrelated parts of a result."""
_ORDINARY_WORD = re.compile("[a-z_]{1,15}")
_QUOTED_INPUT = re.compile(r"input_value=.*, input_type=")
"""pydantic's errors quote a long input without its middle, which would leave half of a secret unmatched."""
_MAX_BACKSLASHES = 8
"""One backslash becomes this many in text that has been quoted three times."""


class McpCredentials:
    """The secrets of all MCP servers.

    A long secret is hidden wherever it occurs. A short one is hidden in results and tool definitions only
    where it is a whole value or is quoted.
    """

    def __init__(self, servers: Sequence[McpServerSettings], environment: Mapping[str, str]) -> None:
        names = [name for server in servers for name in server.secret_variables]
        self._values = {name: environment[name] for name in names if name in environment}
        secrets = {value.strip() for value in self._values.values()} - {""}
        self._short = {secret for secret in secrets if len(secret) < _LONG_SECRET}
        # A Secret may hold "Bearer TOKEN" or several lines, and a message only a part.
        secrets |= {word for secret in secrets for word in secret.split() if len(word) >= _LONG_SECRET}
        # Hosted servers often take their key in the URL.
        queries = (urlsplit(server.url or "").query for server in servers)
        self._all = _pattern(secrets | {f"?{query}" for query in queries if query})
        self._long = _pattern(secrets - self._short)
        short = _pattern(self._short)
        self._quoted_short = short and re.compile(rf"""(?<=["'])(?:{short.pattern})(?=\\*["'])""")

    def resolve(self, values: Mapping[str, McpValue]) -> dict[str, str]:
        for name, value in values.items():
            if value.variable and value.variable not in self._values:
                raise TercetError(f"the secret for {name} is missing: {value.variable} is not set")
        return {name: it.text + self._values.get(it.variable or "", "") for name, it in values.items()}

    def hide(self, message: str) -> str:
        message = _QUOTED_INPUT.sub("input_type=", message)
        return self._all.sub(HIDDEN, message) if self._all else message

    def hide_within(self, data: Any, renamed: dict[str, str] | None = None) -> Any:
        """Hides long secrets anywhere in a JSON value. `renamed` receives each changed key's original."""
        if self._long is None:
            return data
        if isinstance(data, dict):
            hidden = {}
            for key, item in data.items():
                name = plain = self._long.sub(HIDDEN, key)
                number = 1
                while name != key and (name in hidden or name in data):
                    name = f"{plain} {(number := number + 1)}"
                if name != key and renamed is not None:
                    renamed[name] = key
                hidden[name] = self.hide_within(item, renamed)
            return hidden
        if isinstance(data, list):
            return [self.hide_within(item, renamed) for item in data]
        if isinstance(data, str):
            return self._long.sub(HIDDEN, data)
        return HIDDEN if isinstance(data, int | float) and self._long.search(str(data)) else data

    def hide_short(self, data: Any) -> Any:
        """Hides a short secret where it is a whole key or string of a JSON value, or is quoted in one."""
        if self._quoted_short is None:
            return data
        if isinstance(data, dict):
            return {self.hide_short(key): self.hide_short(item) for key, item in data.items()}
        if isinstance(data, list):
            return [self.hide_short(item) for item in data]
        if isinstance(data, str):
            return HIDDEN if data.strip() in self._short else self._quoted_short.sub(HIDDEN, data)
        return data

    def hide_in_annotations(self, tool: Any) -> Any:
        """Applies `hide_short` to a tool's definition, except to names and constraints, which calls need."""
        if isinstance(tool, dict):
            return {
                key: self.hide_short(item) if _is_annotation(key, item) else self.hide_in_annotations(item)
                for key, item in tool.items()
            }
        return [self.hide_in_annotations(item) for item in tool] if isinstance(tool, list) else tool

    def hide_in_result(self, result: CallToolResult) -> CallToolResult:
        data = result.model_dump(mode="json", by_alias=True, exclude_none=True, exclude={"meta"})
        # A short secret may be a word of the protocol, such as "text", so only the payload is searched.
        texts = [(block, "text") for block in data["content"] if "text" in block]
        for part, key in (*texts, (data, "structuredContent")):
            part[key] = self.hide_short(part.get(key))
        return CallToolResult.model_validate(self.hide_within(data))

    def is_in_name(self, name: str) -> bool:
        """Whether a tool's name holds a secret. An ordinary word, such as "postgres", does not count."""
        found = self._long.findall(name) if self._long else []
        return not all(map(_ORDINARY_WORD.fullmatch, found))

    def hide_from_log(self, record: logging.LogRecord) -> bool:
        """A logging filter. Libraries log what servers send, which may include a secret."""
        message = record.getMessage()
        if record.exc_info:
            message += "\n" + logging.Formatter().formatException(record.exc_info)
        record.msg, record.args, record.exc_info, record.exc_text = self.hide(message), None, None, None
        return True


def restore_keys(data: Any, renamed: Mapping[str, str]) -> Any:
    """Undoes `hide_within` for the keys of a call's arguments, which follow the schema that was shown."""
    if isinstance(data, dict):
        return {renamed.get(key, key): restore_keys(item, renamed) for key, item in data.items()}
    return [restore_keys(item, renamed) for item in data] if isinstance(data, list) else data


def _is_annotation(key: str, value: object) -> bool:
    """A parameter can be named "description" too, and then its value is a schema."""
    return key in ("default", "examples") or (key in ("title", "description") and isinstance(value, str))


def _pattern(secrets: set[str]) -> re.Pattern[str] | None:
    ordered = sorted(secrets, key=len, reverse=True)
    forms = ("".join(map(_spellings, re.findall(r"\\+|.", it, re.DOTALL))) for it in ordered)
    return re.compile("|".join(forms)) if secrets else None


def _spellings(piece: str) -> str:
    """Matches a character, or a run of backslashes, as JSON, Python or a URL may spell it."""
    if piece.isascii() and piece.isalnum():
        return piece
    if piece[0] == "\\":
        return rf"(?:\\{{{len(piece)},{_MAX_BACKSLASHES * len(piece)}}}|(?:%5[Cc]){{{len(piece)}}})"
    escapes = {json.dumps(piece)[1:-1], ascii(piece)[1:-1], f"\\u{ord(piece):04x}", f"\\{piece}"} - {piece}
    spelt = [re.escape(it).replace(r"\\", rf"\\{{1,{_MAX_BACKSLASHES}}}") for it in sorted(escapes)]
    in_url = {quote(piece, safe="", errors="replace"), "+" if piece == " " else piece} - {piece}
    return f"(?:{re.escape(piece)}|(?i:{'|'.join([*spelt, *map(re.escape, sorted(in_url))])}))"
