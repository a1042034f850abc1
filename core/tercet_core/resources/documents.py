"""Reads and writes YAML and JSON as kubectl does, with line numbers and limits on size and depth.

PyYAML and kubectl read some unquoted words differently: `y` and `1e5` are a boolean and a number only to
kubectl, and `2024-08-01` and `1:30` are a date and a number only to PyYAML. This module follows kubectl.
"""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import yaml
from yaml.composer import Composer
from yaml.constructor import SafeConstructor
from yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode
from yaml.reader import ReaderError

from tercet_core.errors import FieldPath

MAX_BYTES = 2 * 2**20
"""The limit on a file, both as it is and with its aliases expanded."""
MAX_DEPTH = 64

_TAG = "tag:yaml.org,2002:"
_UNQUOTED = {
    "null": "~|null|Null|NULL|",
    "bool": "[yYnN]|yes|Yes|YES|no|No|NO|true|True|TRUE|false|False|FALSE|on|On|ON|off|Off|OFF",
    "int": "[-+]?(0b[01]+|0o?[0-7]+|0x[0-9a-fA-F]+|0|[1-9][0-9_]*)",
    "float": r"[-+]?(\.[0-9]+|[0-9]+(\.[0-9]*)?)([eE][-+]?[0-9]+)?",
    "merge": "<<",
}
_RESOLVERS = [(_TAG + name, re.compile(rf"({pattern})\Z")) for name, pattern in _UNQUOTED.items()]
_JSON_ESCAPE = re.compile(r"\\\\|(\\u(?i:d[89ab][0-9a-f]{2})\\u(?i:d[c-f][0-9a-f]{2}))")


class DocumentError(Exception):
    """A file is not valid YAML, or exceeds a limit. `line` is where, if that is known."""

    def __init__(self, message: str, line: int | None = None) -> None:
        super().__init__(message)
        self.line = line


@dataclass(frozen=True)
class YamlDocument:
    """One parsed document. Only `value` checks its contents, so errors in unused objects are ignored."""

    node: Node

    def text(self, key: str) -> str:
        """A top-level field's text, or "" if it has none."""
        _, node = _child(self.node, key) or (None, None)
        return node.value if isinstance(node, ScalarNode) else ""

    def items(self) -> list["YamlDocument"]:
        """The members of a Kubernetes list, or of a plain one."""
        _, node = _child(self.node, "items") or (None, self.node)
        return [YamlDocument(item) for item in node.value] if isinstance(node, SequenceNode) else []

    def line(self, path: FieldPath = ()) -> int:
        """The line of a field, or of the nearest section above it that is present."""
        start = node = self.node
        for step in path:
            if (found := _child(node, step)) is None:
                break
            start, node = found
        return _line(start)

    def value(self) -> Any:
        return _value(self.node)


def read_documents(data: bytes) -> list[YamlDocument]:
    if len(data) > MAX_BYTES:
        raise DocumentError(f"is larger than {MAX_BYTES >> 20} MiB, the most that a manifest may be")
    text = _decode(data)
    loader = _KubectlLoader(text)
    documents = []
    try:
        while loader.check_node():
            if (node := loader.get_node()) is not None:
                documents.append(YamlDocument(node))
    except ReaderError as error:
        line = text.encode().count(b"\n", 0, error.position) + 1
        raise DocumentError(f"is not text ({error.reason}); save it as UTF-8", line) from None
    except yaml.MarkedYAMLError as error:
        raise _syntax_error(error, text) from None
    return documents


def write_documents(values: Iterable[object], *, sort_keys: bool = False) -> str:
    return yaml.dump_all(values, Dumper=_KubectlDumper, sort_keys=sort_keys, explicit_start=True, width=2**20)


class _KubectlLoader(Composer, yaml.CSafeLoader):
    """A loader that parses with libyaml, as kubectl does, and composes nodes in Python to enforce limits."""

    yaml_implicit_resolvers = {None: _RESOLVERS}  # noqa: RUF012

    def __init__(self, text: str) -> None:
        yaml.CSafeLoader.__init__(self, text.encode())
        Composer.__init__(self)
        self._size = self._depth = self._deepest = 0
        self._extents: dict[Node, tuple[int, int]] = {}

    def compose_node(self, parent: Node | None, index: Any) -> Node:
        event: Any = self.peek_event()
        line = event.start_mark.line + 1
        size_before, deepest_before = self._size, self._deepest
        self._deepest = self._depth = self._depth + 1
        self._check_limits(line)
        node = super().compose_node(parent, index)
        if not isinstance(event, yaml.AliasEvent):
            self._size += len(event.value) if isinstance(event, yaml.ScalarEvent) else 1
            self._extents[node] = (self._size - size_before + 1, self._deepest - self._depth)
        elif node in self._extents:
            size, height = self._extents[node]
            self._size, self._deepest = self._size + size, self._depth + height
        else:
            raise DocumentError(f"the alias *{event.anchor} is inside its own anchor; remove it", line)
        self._check_limits(line)
        self._depth, self._deepest = self._depth - 1, max(self._deepest, deepest_before)
        return node

    def _check_limits(self, line: int) -> None:
        if self._deepest > MAX_DEPTH:
            raise DocumentError(f"is nested more than {MAX_DEPTH} levels deep", line)
        if self._size > MAX_BYTES:
            raise DocumentError(f"its aliases expand to more than {MAX_BYTES >> 20} MiB; use fewer", line)


class _KubectlDumper(yaml.SafeDumper):
    """A dumper that quotes any string that PyYAML or kubectl would read as another type."""

    yaml_implicit_resolvers = yaml.SafeDumper.yaml_implicit_resolvers | {None: _RESOLVERS}

    def ignore_aliases(self, data: object) -> bool:
        return True


def _decode(data: bytes) -> str:
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise DocumentError(f"is not text ({error.reason}); save it as UTF-8", line) from None
    if re.match(r'\s*\{\s*"', text):
        # JSON escapes an emoji as two halves, which YAML does not allow.
        text = _JSON_ESCAPE.sub(lambda match: json.loads(f'"{match[1]}"') if match[1] else match[0], text)
    # Files joined with `cat` keep their byte-order marks.
    return text.replace("\n\ufeff", "\n")


def _syntax_error(error: yaml.MarkedYAMLError, text: str) -> DocumentError:
    problem = error.problem or ""
    if "nesting depth" in problem:
        return DocumentError(f"is nested more than {MAX_DEPTH} levels deep")
    if odd := re.search(r"(^ *|[:-])\xa0", text, re.MULTILINE):
        message = "has a no-break space, as text copied from a web page may; use plain spaces"
        return DocumentError(message, text.count("\n", 0, odd.start()) + 1)
    if "tab character" in problem or "cannot start any token" in problem:
        fix = "indent with spaces, not tabs, and quote a value that starts with a symbol"
    elif "alias" in problem:
        fix = "define its anchor first, or quote a value that starts with *"
    else:
        fix = "check the indentation, brackets and quotes here and just above"
    context = f" {error.context} from line {error.context_mark.line + 1}" if error.context_mark else ""
    line = error.problem_mark.line + 1 if error.problem_mark else None
    return DocumentError(f"is not valid YAML ({problem}{context}); {fix}", line)


def _line(node: Node) -> int:
    return int(node.start_mark.line) + 1


def _child(node: Node, step: str | int) -> tuple[Node, Node] | None:
    """The node at which a key or an index starts, and the node of its value."""
    if isinstance(node, MappingNode):
        return next(((key, value) for key, value in reversed(_entries(node)) if key.value == step), None)
    if isinstance(node, SequenceNode) and isinstance(step, int) and step < len(node.value):
        return node.value[step], node.value[step]
    return None


def _entries(node: MappingNode) -> list[tuple[Node, Node]]:
    """A mapping's entries, including those merged with `<<`. A later entry overrides an earlier one."""
    merged: list[tuple[Node, Node]] = []
    own = []
    for key, value in node.value:
        if key.tag != _TAG + "merge":
            own.append((key, value))
            continue
        for source in reversed(value.value if isinstance(value, SequenceNode) else [value]):
            if not isinstance(source, MappingNode):
                raise DocumentError("<< must name a section, as in `<<: *defaults`", _line(key))
            merged += _entries(source)
    return merged + own


def _value(node: Node) -> Any:
    if isinstance(node, SequenceNode):
        return [_value(item) for item in node.value]
    if isinstance(node, MappingNode):
        _check_keys(node)
        return {key.value: _value(value) for key, value in _entries(node) if isinstance(key, ScalarNode)}
    return _scalar(node)


def _check_keys(node: MappingNode) -> None:
    lines: dict[str, int] = {}
    for key, _ in node.value:
        if not isinstance(key, ScalarNode):
            raise DocumentError("a key must be plain text; quote a value that starts with {{", _line(key))
        if key.value in lines and key.tag != _TAG + "merge":
            message = f"{key.value[:80]!r} is already set on line {lines[key.value]}; remove one of the two"
            raise DocumentError(f"{message}, or put --- between two objects", _line(key))
        lines[key.value] = _line(key)


def _scalar(node: Node) -> object:
    kind, text = node.tag.removeprefix(_TAG), node.value
    if kind == "str":
        return text
    if not re.fullmatch(_UNQUOTED.get(kind, "(?!)"), text) or kind == "merge" or len(text) > 100:
        raise DocumentError(f"cannot read {text[:80]!r} as {kind!r}; put it in quotes", _line(node))
    if kind == "bool":  # PyYAML does not know `y` and `n`.
        return text.lower() in ("y", "yes", "true", "on")
    value = SafeConstructor().construct_object(node)
    return int(value) if isinstance(value, float) and value.is_integer() else value
