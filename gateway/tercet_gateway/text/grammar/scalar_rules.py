"""Writes the Lark rules of strings, numbers, booleans and null. llguidance does that itself for JSON."""

from collections.abc import Sequence
from functools import partial

from tercet_gateway.text.call_format import ValueForm
from tercet_gateway.text.grammar.dialects import Json
from tercet_gateway.text.grammar.lark import (
    ANY_BYTES,
    ANY_TEXT,
    ending_with,
    json_rule,
    lexeme_rule,
    short_hash,
    string,
)
from tercet_gateway.text.grammar.notation import (
    ESCAPED_STRING,
    Syntax,
    python_string,
    text_conditions,
    without,
)
from tercet_gateway.text.grammar.quoted_strings import quoted_string
from tercet_gateway.text.grammar.schema_reader import SchemaNode, SchemaReader

_CONSTANTS = ((True, "boolean"), (False, "boolean"), (None, "null"))
_WITHIN_LINE = r"/((?s:.*)[^\n])?/"


class ScalarError(ValueError):
    """A string has a keyword that cannot be enforced. A reader that checks scalars leaves it out."""


class ScalarRuleWriter:
    """Adds to one schema's `rules`."""

    def __init__(self, reader: SchemaReader, syntax: Syntax, rules: dict[str, str]) -> None:
        self._reader, self._syntax, self._rules = reader, syntax, rules

    def leaf(self, schema: Json) -> str:
        body = json_rule(schema)
        self._rules[name := f"j{short_hash(body)}"] = body
        return name

    def write(self, types: list[str], nodes: Sequence[SchemaNode], form: ValueForm | None) -> str | None:
        """A value of one of the types that fits all the nodes, or None. `form` has the tags around it."""
        syntax, parts = self._syntax, [node.scalar for node in nodes if node.scalar]
        if not syntax.tags:
            usual = self._in_json(types, parts, nodes[0].path)
            escaped = syntax.notation == "ascii" and "string" in types and not parts
            return f"{usual} | {ESCAPED_STRING}" if escaped else usual
        is_raw = bool(form and form.is_raw)
        in_json = [it for it in types if it != "string" or not (is_raw or syntax.notation == "bare")]
        options = [self._in_json(in_json, parts, nodes[0].path)]
        # Jinja prints constants as Python does, so even templates that write JSON have taught these.
        options += [string(str(it)) for it, kind in _CONSTANTS if kind in types and _listed(it, parts)]
        if "string" in types and (is_raw or syntax.notation in ("python", "bare")):
            options.append(self._string(parts, nodes[0].path, form if is_raw else None))
        return " | ".join(filter(None, options)) or None

    def key_conditions(self, nodes: Sequence[SchemaNode]) -> list[str]:
        """What `propertyNames` asks of a key that is not a JSON string."""
        for node in nodes:
            if node.options:
                self._reader.warn(node.path, "a union of keys cannot be enforced in this model's calls")
        return [it for node in nodes for it in self._conditions([node.scalar], node.path) or ()]

    def _in_json(self, types: list[str], parts: Sequence[Json], path: str) -> str | None:
        if not types:
            return None
        typed = {"type": types}
        schema = {**typed, "allOf": parts} if len(parts) > 1 else {**typed, **(parts[0] if parts else {})}
        if not parts or not (error := self._reader.error_in_scalar(schema)):
            return self.leaf(schema)
        if "nsatisfiable" in error:
            return None
        self._reader.warn(path, error)
        return self.leaf(typed)

    def _conditions(self, parts: Sequence[Json], path: str) -> list[str] | None:
        """None if no string fits. That is checked as for JSON, or a model could begin one and never end."""
        if parts and (error := self._reader.error_in({"type": "string", "allOf": list(parts)})):
            if "nsatisfiable" in error:
                return None
            raise ScalarError(error)
        return text_conditions(parts, partial(self._reader.warn, path))

    def _string(self, parts: Sequence[Json], path: str, form: ValueForm | None) -> str | None:
        syntax = self._syntax
        assert syntax.tags
        if (conditions := self._conditions(parts, path)) is None:
            return None
        if form and form.is_quoted:
            body = quoted_string(form.end, syntax.tags.followers, parts, conditions, self._reader)
            return self._lexeme(body, False) if body else None
        if not form and syntax.notation == "python":
            return self._lexeme(python_string(conditions), False)
        conditions += [
            f"~({string(it)} {ANY_BYTES})" for it in (syntax.longer_openings(form) if form else ())
        ]
        end = form.end if form else syntax.tags.quote
        if form and form.inline_end:
            return self._lines(form, syntax.tags.followers, conditions)
        text = without(end, conditions) if conditions else ANY_TEXT
        opening = "" if form else syntax.literal(end)
        return f"{opening} {self._ended(text, end, is_free=not conditions)}"

    def _lines(self, form: ValueForm, followers: Sequence[str], conditions: Sequence[str]) -> str:
        """A string whose end tag belongs on a line of its own. Elsewhere, that may be part of the string.

        The lexer never goes back, so each such tag ends a lexeme, and the next one shows what it was. No
        condition can span lexemes, so a string with any ends at the first.
        """
        tag = form.inline_end
        if conditions:
            text = without(tag, conditions)
            ends = ((text, form.end), (f"({text} & {_WITHIN_LINE})", tag))
            return " | ".join(self._ended(*it, is_free=False) for it in ends)
        more = "".join(f" & ~({string(it)} {ANY_BYTES})" for it in followers)
        inline, last = (
            self._ended(f"({_WITHIN_LINE}{more})", tag),
            self._ended(f"({ANY_TEXT}{more})", form.end),
        )
        return f"{self._ended(ANY_TEXT, form.end)} | {self._ended(_WITHIN_LINE, tag)} ({inline})* ({last})?"

    def _ended(self, text: str, end: str, *, is_free: bool = True) -> str:
        return ending_with(text, end, self._syntax.split, self._lexeme, is_free=is_free)

    def _lexeme(self, body: str, lazy: bool) -> str:
        name, definition = lexeme_rule(body, lazy)
        self._rules[definition] = body
        return name


def _listed(value: bool | None, parts: Sequence[Json]) -> bool:
    return all(any(it is value for it in part["enum"]) for part in parts if "enum" in part)
