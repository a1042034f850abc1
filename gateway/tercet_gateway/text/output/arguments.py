"""Reads a call's arguments in the model's notation, and streams them as JSON.

Each reader returns False if the text ends early or is not in the format, which no grammar allows.
"""

import json
import re
from collections.abc import Collection, Sequence

import pydantic_core

from tercet_gateway.text.call_format import ITEM, KEY, Notation, TaggedArguments, ValueForm
from tercet_gateway.text.output.scanner import Read, Scanner, Sink
from tercet_gateway.text.output.strings import read_literal, read_quoted
from tercet_gateway.text.tools import ValueTypes

_JSON_STRUCTURE = re.compile(r'\\.?|["{}]', re.DOTALL)
_WORD = re.compile(r"[\w.+-]*", re.ASCII)
_CONSTANTS = {"True": "true", "False": "false", "None": "null"}
_TYPE_NAMES = {bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
_EMPTY = {"string": '""', "array": "[]", "object": "{}", "null": "null"}
"""What nested tags with nothing between them stand for: the first that the schema allows."""
_MAX_DEPTH = 120


def read_json_object(scanner: Scanner, sink: Sink) -> Read[bool]:
    """Passes the model's own text on."""
    depth, in_string = 0, False
    while True:
        end, complete = len(scanner.held), False
        for match in _JSON_STRUCTURE.finditer(scanner.held):
            if match[0] == "\\":  # The escaped character has not come yet.
                end = end if scanner.last else match.start()
            elif match[0] == '"':
                in_string = not in_string
            elif match[0] in "{}" and not in_string:
                depth += 1 if match[0] == "{" else -1
                if not depth:
                    end, complete = match.end(), True
                    break
        if text := scanner.held[:end]:
            scanner.skip(text)
            sink(text)
        if complete or scanner.last:
            return complete
        yield


class TaggedReader:
    """Reads arguments that are written one at a time. Strings stream as they come."""

    def __init__(self, scanner: Scanner, tags: TaggedArguments, notation: Notation, sink: Sink) -> None:
        self._scanner, self._tags, self._notation, self._sink = scanner, tags, notation, sink
        self._after_keys = {form.after_key for form in tags.forms}
        self._quote = tags.quote if notation == "bare" else ""

    def read(self, types: ValueTypes, followers: Collection[str]) -> Read[bool]:
        """One of `followers` comes after the last argument, and stays unread."""
        scanner, tags = self._scanner, self._tags
        lead, ends, separator = tags.first, [tags.empty + it for it in followers], ""
        self._sink("{")
        while (found := (yield from scanner.peek([*ends, lead]))) not in ends:
            if found is None:
                return False
            scanner.skip(lead)
            key, forms = yield from self._key(types)
            if not forms:
                return False
            self._sink(f"{separator}{_dumps(key)}: ")
            if not (yield from self._value(key, forms, types.of_member(key), 0)):
                return False
            lead, ends, separator = tags.between, list(followers), ", "
        scanner.skip("" if separator else tags.empty)
        self._sink("}")
        return True

    def _key(self, types: ValueTypes) -> Read[tuple[str, list[ValueForm]]]:
        """The key, and the forms that begin with the text after it."""
        scanner, after = self._scanner, self._after_keys
        odd = {key + it: key for key in types.named_keys if any(it in key for it in after) for it in after}
        start = odd.get((yield from scanner.peek(odd)) or "", "")
        scanner.skip(start)
        rest, marker = yield from scanner.text_until(after)
        scanner.skip(marker or "")
        return start + rest, [form for form in self._tags.forms if form.after_key == marker]

    def _value(self, key: str, forms: Sequence[ValueForm], types: ValueTypes, depth: int) -> Read[bool]:
        scanner, form = self._scanner, forms[0]
        allowed = types.types & frozenset[str]().union(*(it.types for it in forms))
        if form.is_raw and (len(forms) == 1 or allowed == {"string"}):
            self._sink('"')
            complete = yield from self._raw(form, lambda text: self._sink(_dumps(text)[1:-1]))
            self._sink('"' * complete)
        elif self._notation == "tags" and (yield from self._opens_member(form)):
            complete = depth < _MAX_DEPTH and (yield from self._nested(form, types, depth + 1))
        elif self._notation == "tags" or (form.is_raw and "string" in allowed):
            parts: list[str] = []
            if complete := (yield from self._raw(form, parts.append)):
                text = "".join(parts)
                self._sink(_dumps(text) if text in types.listed_strings else self._typed(text, allowed))
        else:
            complete = yield from _read_value(scanner, self._sink, self._quote)
        return complete and (yield from self._close(form, key))

    def _raw(self, form: ValueForm, sink: Sink) -> Read[bool]:
        scanner, followers = self._scanner, self._tags.followers
        if form.is_quoted:
            return (yield from read_quoted(scanner, [form.end + it for it in followers], sink))
        inline = [form.inline_end + it for it in followers if form.inline_end]
        found = yield from scanner.until([form.end, *inline], sink, is_due=True)
        if found in inline:
            scanner.held = f"\n{scanner.held}"
        return found is not None

    def _close(self, form: ValueForm, key: str) -> Read[bool]:
        """A grammar cannot make a key that the model chose come again, so any key closes a value."""
        scanner, (_, repeats_key, rest) = self._scanner, form.after_value.partition(KEY)
        if (yield from scanner.take([form.end])) is None:
            return False
        if repeats_key:
            yield from scanner.take([key])
            yield from scanner.text_until([rest])
        return (yield from scanner.take([rest])) is not None

    def _opens_member(self, form: ValueForm) -> Read[bool]:
        return (yield from self._scanner.peek([self._tags.between, form.end])) == self._tags.between

    def _nested(self, outer: ValueForm, types: ValueTypes, depth: int) -> Read[bool]:
        count, is_array = 0, False
        while (yield from self._opens_member(outer)):
            self._scanner.skip(self._tags.between)
            key, forms = yield from self._key(types)
            if not forms:
                return False
            if not count:
                is_array = key == ITEM and "array" in types.types
            self._sink(
                (", " if count else "[" if is_array else "{") + ("" if is_array else f"{_dumps(key)}: ")
            )
            inner = types.of_item(count) if is_array else types.of_member(key)
            if not (yield from self._value(key, forms, inner, depth)):
                return False
            count += 1
        self._sink("]" if is_array else "}")
        return True

    def _typed(self, text: str, allowed: frozenset[str]) -> str:
        """Text is a string only if it is no value of another allowed type."""
        if not text and self._notation == "tags":
            return next((empty for name, empty in _EMPTY.items() if name in allowed), '""')
        scanner, parts = Scanner(f"{text} ", last=True), list[str]()
        next(_read_value(scanner, parts.append, self._quote), None)
        try:
            value = pydantic_core.from_json("".join(parts), allow_inf_nan=False)
        except ValueError:
            return _dumps(text)
        name = "null" if value is None else _TYPE_NAMES.get(type(value))
        return "".join(parts) if name in allowed and scanner.held == " " else _dumps(text)


def _read_value(scanner: Scanner, sink: Sink, quote: str) -> Read[bool]:
    """Reads a value in JSON or as Python prints it. With `quote`, strings are in that and keys bare."""
    open_brackets, starts, previous = list[str](), [*"{}[],:", *([quote] if quote else "\"'")], ""
    while True:
        if open_brackets:
            yield from scanner.skip_whitespace()
        is_key = bool(quote) and open_brackets[-1:] == ["{"] and previous in ("{", ",")
        previous = start = (yield from scanner.take(["}"] if is_key else starts)) or ""
        if start in ("{", "["):
            open_brackets.append(start)
            text = start
        elif start in ("}", "]", ",", ":"):
            if not open_brackets:
                return False
            text = f"{start} " if start in ",:" else start
            del open_brackets[len(open_brackets) - (start in "}]") :]
        elif is_key or (quote and start):
            string, end = yield from scanner.text_until([start or ":"])
            scanner.skip(start)
            text = _dumps(string) if end else ""
        elif start:
            text = yield from read_literal(scanner, start)
        else:
            word = yield from scanner.take_run(_WORD)
            text = _CONSTANTS.get(word, word) if scanner.held else ""
        if not text:
            return False
        sink(text)
        if not open_brackets:
            return True


def _dumps(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
