"""Each command's arguments, so that the manual says what `--help` says."""

import re
from collections.abc import Iterator
from enum import Enum
from typing import Any

import typer
from typer.main import get_command

from manual.markdown import code, table
from tercet.main import app

Row = tuple[str, str, str]

_HEADINGS = ("Argument", "Default", "Meaning")


def tables() -> dict[str, str]:
    return dict(_group("tercet", get_command(app)))


def _group(name: str, group: Any) -> Iterator[tuple[str, str]]:
    """A table for each command of a group, and one for the options that all of them take."""
    commands = {f"{name} {word}": it for word, it in group.commands.items() if not it.hidden}
    rows = {title: _rows(it) for title, it in commands.items()}
    shared = [row for row in next(iter(rows.values())) if all(row in it for it in rows.values())]
    if shared:
        yield name, table(_HEADINGS, shared)
    for title, command in commands.items():
        if hasattr(command, "commands"):
            yield from _group(title, command)
        else:
            own = [row for row in rows[title] if row not in shared]
            yield title, f"{command.help}\n\n{table(_HEADINGS, own)}"


def _rows(command: Any) -> list[Row]:
    return [_row(it, typer.Context(command)) for it in command.params if not it.hidden]


def _row(parameter: Any, context: typer.Context) -> Row:
    is_option = parameter.opts[0].startswith("-")
    spelling = code(parameter.get_help_record(context)[0] if is_option else parameter.metavar)
    meaning = parameter.help or ""
    if in_words := re.search(r"Default: (.+?)\.(?: |$)", meaning):
        return spelling, in_words[1], meaning.replace(in_words[0], "")
    default = parameter.default.value if isinstance(parameter.default, Enum) else parameter.default
    return spelling, "required" if parameter.required else code(default), meaning
