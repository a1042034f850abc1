"""Walks the request types of the official SDKs, and makes a small request for each field at any depth.

A path reads like `messages[user].content[text].citations`. Brackets hold the `type` or `role` of an object.
"""

import typing
from collections.abc import Iterator, Mapping
from functools import cache
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, NamedTuple, Union, get_args, get_origin

from typing_extensions import NotRequired, Required, get_type_hints, is_typeddict  # noqa: UP035

_TAGS = ("type", "role")


class SdkField(NamedTuple):
    """One field of a request type, with requests that differ in nothing else."""

    path: str
    without: Any
    """The least request that has the field's object. A required field has its first value there."""
    given: list[Any]
    """That request with each sample value of the field."""


def sdk_fields(kind, descend=lambda path: True) -> Iterator[SdkField]:
    """`descend(path)` says whether to look into a field, or into one kind of object such as `tools[bash]`."""
    return _fields(kind, "", lambda value: value, descend, ())


def _fields(kind, path, place, descend, parents):
    least = _least(kind)
    for name, (hint, _) in _hints(kind).items():
        here = f"{path}.{name}".removeprefix(".")

        def put(value, name=name):
            return place(least | {name: value})

        yield SdkField(here, place(least), [put(value) for value in _samples(hint)])
        for inner, wrap in _objects(hint, put) if descend(here) else ():
            # A type that holds itself is followed once.
            if inner not in (*parents, kind) and descend(here + _tag(inner)):
                yield from _fields(inner, here + _tag(inner), wrap, descend, (*parents, kind))


@cache
def _hints(kind):
    """Each field's type, and whether it is required."""
    hints = get_type_hints(kind, include_extras=True)
    return {name: (hint, _is_required(hint)) for name, hint in hints.items()}


def _is_required(hint):
    return _is_required(get_args(hint)[0]) if get_origin(hint) is Annotated else get_origin(hint) is Required


def _options(hint):
    """The members of a union, apart from None and from the SDK's reply models, which repeat its types."""
    if isinstance(hint, typing.ForwardRef | str) or hint is NoneType or hasattr(hint, "model_fields"):
        return []
    if get_origin(hint) in (Required, NotRequired, Annotated):
        return _options(get_args(hint)[0])
    if hasattr(hint, "__value__"):
        return _options(hint.__value__)
    if get_origin(hint) in (Union, UnionType):
        return [option for member in get_args(hint) for option in _options(member)]
    return [hint]


def _is_mapping(hint):
    return isinstance(origin := get_origin(hint), type) and issubclass(origin, Mapping)


def _item(hint):
    """What a list holds, or None for any other type."""
    return None if get_origin(hint) in (None, Literal) or _is_mapping(hint) else get_args(hint)[0]


def _objects(hint, place):
    for option in _options(hint):
        if is_typeddict(option):
            yield option, place
        elif item := _item(option):
            yield from _objects(item, lambda value: place([value]))


def _tag(kind):
    hints = _hints(kind)
    tags = (it for name in _TAGS if name in hints for it in _options(hints[name][0]))
    return next((f"[{get_args(it)[0]}]" for it in tags if get_origin(it) is Literal), "")


def _least(kind):
    wanted = {name: hint for name, (hint, required) in _hints(kind).items() if required or name in _TAGS}
    return {name: next(_samples(hint), None) for name, hint in wanted.items()}


def _samples(hint):
    for option in _options(hint):
        if is_typeddict(option):
            yield _least(option)
        elif get_origin(option) is Literal:
            yield from get_args(option)
        elif item := _item(option):
            yield from ([value] for value in _samples(item))
        elif _is_mapping(option):
            yield from ({"1": value} for value in _samples(get_args(option)[1]))
        else:
            scalars = {str: ["a", "b"], bool: [False, True], int: [1, 2], float: [0.25, 0.5]}
            yield from scalars.get(option, [{}, {"a": 1}])
