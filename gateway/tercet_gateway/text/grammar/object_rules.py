"""The Lark rules of an object whose keys may come in any order.

llguidance's rules can carry a parameter of 64 bits. Here it has a bit for each key that has been written, so
the grammar grows with the number of keys and not with the number of their orders.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Literal, NamedTuple

from tercet_gateway.text.grammar.lark import comma_separated, key_string

PARAMETER_BITS = 64

RequiredOrder = Literal["any", "listed", "first"]
"""Required keys come in any order, in the schema's order, or in that order before all others."""


class Punctuation(NamedTuple):
    """The Lark expressions around and between the members of an object or an array."""

    opening: str
    comma: str
    closing: str
    empty: str
    colon: str = '": "'
    key: Callable[[str], str] = key_string

    def member(self, key: str, value: str) -> str:
        return f"{self.key(key)} {self.colon} {value}"

    def repeated(self, item: str, least: int, most: int | None) -> str:
        some = f"{self.opening} {comma_separated(item, max(least, 1), most, self.comma)} {self.closing}"
        return some if least else f"({some} | {self.empty})"


JSON_OBJECT = Punctuation('"{"', '", "', '"}"', '"{" "}"')


class ObjectMembers(NamedTuple):
    """What an object may hold. Each key has the name of its value's rule."""

    required: Mapping[str, str]
    optional: Mapping[str, str]
    unnamed: Sequence[str]
    """The rule bodies of members whose keys the model chooses."""
    least: int
    most: int | None
    """`least` and `most` count the members that are not required."""


class ObjectRules(NamedTuple):
    """An object's rule body, and the rules that it refers to."""

    body: str
    rules: Mapping[str, str] = {}
    untracked: int = 0
    """How many optional keys got no bit, so that nothing keeps them from coming twice."""


def write_object(name: str, members: ObjectMembers, order: RequiredOrder, marks: Punctuation) -> ObjectRules:
    """Whatever the order, the other keys can still come after the last required one, so none is lost."""
    comma = marks.comma
    required = [marks.member(key, value) for key, value in members.required.items()]
    if not members.optional and not members.unnamed:
        if order != "any" or not 1 < len(required) <= PARAMETER_BITS:
            listed = f"{marks.opening} {f' {comma} '.join(required)} {marks.closing}"
            return ObjectRules(listed if required else marks.empty)
    elif not required and not members.optional:
        return ObjectRules(marks.repeated(f"({_either(members.unnamed)})", members.least, members.most))
    if order == "first" and required:
        opening = f"{marks.opening} {f' {comma} '.join(required)}"
        if not members.optional and not members.least and members.most is None:
            return ObjectRules(f"{opening} ({comma} ({_either(members.unnamed)}))* {marks.closing}")
        return _with_parameter(name, [], members, marks, in_order=False)._replace(
            body=f"{opening} {name}a::0"
        )
    return _with_parameter(name, required, members, marks, in_order=order != "any")


def _with_parameter(
    name: str, required: list[str], members: ObjectMembers, marks: Punctuation, *, in_order: bool
) -> ObjectRules:
    """From its lowest bit, the parameter holds the required keys, the optional ones, and a count of these."""
    least, most, comma, closing = members.least, members.most, marks.comma, marks.closing or '""'
    count_bits = max(least, most or 0).bit_length()
    if len(required) + len(members.optional) + count_bits > PARAMETER_BITS:
        in_order = True  # A position takes fewer bits, which leaves more for the optional keys.
    start = len(required).bit_length() if in_order else len(required)
    if start + len(members.optional) + count_bits > PARAMETER_BITS and most is None and not members.unnamed:
        most = len(members.optional)  # A model that repeats a key must still come to an end.
        count_bits = most.bit_length()
    optional = list(members.optional.items())
    tracked = optional[: PARAMETER_BITS - start - count_bits]
    end = start + len(tracked)
    seen, count = f"[0:{start}]", f"[{end}:{end + count_bits}]"
    member, after = f"{name}m", f"{name}a"
    counted = f"{name}c" if count_bits else after
    room = most is not None and f"lt({count}, {most})"

    options = [
        f"{it} {after}::incr({seen}) %if eq({seen}, {number})"
        if in_order
        else f"{it} {after}::set_bit({number}) %if bit_clear({number})"
        for number, it in enumerate(required)
    ]
    options += [
        f"{marks.member(key, value)} {counted}::set_bit({bit}){_when(f'bit_clear({bit})', room)}"
        for bit, (key, value) in enumerate(tracked, start)
    ]
    # One lexeme for all the untracked keys of a value keeps the parser's rows short.
    keys_of = defaultdict[str, list[str]](list)
    for key, value in optional[len(tracked) :]:
        keys_of[value].append(marks.key(key))
    rules = {f"{name}k{number}".upper(): _either(keys) for number, keys in enumerate(keys_of.values())}
    free = [f"{keys} {marks.colon} {value}" for keys, value in zip(rules, keys_of, strict=True)] + [
        *members.unnamed
    ]
    first, run = f"{member}::0", ""
    if free and not count_bits:
        # Each member that passes through the parameter nests a rule, and llguidance can close only 1,000
        # at once. Members that change nothing in it are repeated instead, so there can be any number.
        rules[f"{name}f"] = _either(free)
        first, run, free = f"({first} | {name}f {after}::0)", f"({comma} {name}f)* ", []
    options += [f"{it} {counted}::_{_when(room)}" for it in free]

    complete = bool(required) and (f"eq({seen}, {len(required)})" if in_order else f"is_ones({seen})")
    more = [f"not({complete})"] if complete else []
    if free or tracked:
        more.append(_all(not free and f"not(is_ones([{start}:{end}]))", room) or "true")
    # The comma has a condition too, since some key must be able to follow it.
    go_on = f"or({more[0]}, {more[1]})" if len(more) > 1 else more[0]
    close = _when(complete, least > 0 and f"ge({count}, {least})")
    rules[f"{member}::_"] = _either(options)
    rules[f"{after}::_"] = f"{run}{comma} {member}::_ %if {go_on} | {run}{closing}{close}"
    if count_bits and (free or tracked):
        # Without a condition, llguidance treats the rule as an alias of `after`, and drops the increment.
        rules[f"{counted}::_"] = f"{after}::incr({count}) %if ge({count}, 0)"
    body = f"{marks.opening} {first}" if close else f"({marks.opening} {first} | {marks.empty})"
    return ObjectRules(body, rules, len(optional) - len(tracked))


def _either(options: Sequence[str]) -> str:
    return " | ".join(options)


def _all(first: str | bool, second: str | bool = False) -> str:
    return f"and({first}, {second})" if first and second else str(first or second or "")


def _when(first: str | bool, second: str | bool = False) -> str:
    return f" %if {condition}" if (condition := _all(first, second)) else ""
