"""Writes the Lark rules for a schema's nodes.

llguidance compiles JSON schemas itself, but with one order for an object's keys. A model that begins with a
later key then cannot write the earlier optional ones. So objects, arrays and unions are written here, and
only scalars are left to llguidance. Each rule stands for a set of nodes that one value must all fit.
"""

import hashlib
import json
from collections.abc import Iterable, Sequence
from itertools import combinations

from tercet_gateway.text.grammar.dialects import TYPES, Json
from tercet_gateway.text.grammar.lark import COMMA, comma_separated, json_rule, key_string, search_regex
from tercet_gateway.text.grammar.object_rules import ObjectMembers, RequiredOrder, write_object
from tercet_gateway.text.grammar.schema_reader import SchemaNode, SchemaReader, scalar_types

_SPARE_STEPS = 40_000
"""A schema may take a step for each of its characters, and this many more. Unions within `allOf` multiply."""
MAX_NESTED = 150
"""Bounds the stack, here and in llguidance, since references nest deeper than the schema's JSON."""
MAX_ITEMS = 1 << 20
_MAX_FIRST_KEYS = 1500
"""llguidance tracks at most 2,000 alternatives at once. A wider union begins with its required keys."""
_REQUIRED_FIRST = SchemaNode(required_first=True)
_SUMMARY_DEPTH = 4
_STRING = SchemaNode(types=frozenset({"string"}))
_ANY_KEY = r'/([^"\\\x00-\x1F]|\\["\\bfnrt])*/'
"""Each character has one spelling, so a named key cannot pass for another."""
_PLAIN_KEY = r'/[^"\\\x00-\x1F]*/'

Nodes = Sequence[SchemaNode]


def _short_hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:12]


class SchemaRuleWriter:
    """Writes one schema's rules. Their names are hashes, so that the rules of two schemas never clash."""

    def __init__(self, reader: SchemaReader, text: str, *, in_order: bool) -> None:
        """`text` is everything that the rules depend on, apart from `in_order`."""
        self.rules: dict[str, str] = {}
        self.notes: list[str] = []
        """Worth a warning, although every output fits the schema."""
        self._reader = reader
        self._prefix = f"s{_short_hash(f'{in_order} {text}')}"
        self._order: RequiredOrder = "listed" if in_order else "any"
        self._names: dict[tuple[frozenset[SchemaNode], ...], str | None] = {}
        self._unfinished: dict[str, bool] = {}
        """The rules that are being written, and whether each has been referred to from within."""
        self._shared: dict[SchemaNode, list[SchemaNode]] = {}
        self._steps_left = _SPARE_STEPS + len(text)

    def value(self, given: Iterable[SchemaNode], chosen: Nodes = ()) -> str | None:
        """The rule for a value that fits all the nodes, or None. `chosen` has the unions already expanded."""
        nodes = [node for node in self._flattened(given) if node not in chosen]
        key = frozenset(nodes), frozenset(chosen)
        if key in self._names:
            if (known := self._names[key]) in self._unfinished:
                self._unfinished[known] = True
            return known
        if len(self._unfinished) >= MAX_NESTED:
            self._reader.warn(nodes[0].path if nodes else "#", f"it is within over {MAX_NESTED} others")
            return self._leaf({})
        self._names[key] = name = f"{self._prefix}_{len(self._names)}"
        self._unfinished[name] = False
        union = next((node for node in nodes if node.options), None)
        options = self._union(union, nodes, chosen) if union else self._by_type(name, nodes)
        recursive = self._unfinished.pop(name)
        if recursive and not options:
            raise ValueError("a part of it refers to itself, and no value fits that part")
        if not options or (len(options) == 1 and options[0] in self.rules and not recursive):
            self._names[key] = options[0] if options else None
        else:
            self.rules[name] = " | ".join(options)
        return self._names[key]

    def _flattened(self, given: Iterable[SchemaNode]) -> list[SchemaNode]:
        found: dict[SchemaNode, None] = {}
        pending = list(given)[::-1]
        while pending:
            if (node := pending.pop()) not in found:
                found[node] = None
                pending += node.parts[::-1]
        self._count_steps(len(found) + 1)
        return [node for node in found if node.constrains]

    def _count_steps(self, steps: int) -> None:
        self._steps_left -= steps
        if self._steps_left < 0:
            raise ValueError("its parts combine in too many ways")

    def _union(self, union: SchemaNode, nodes: Nodes, chosen: Nodes) -> list[str]:
        rest = [node for node in nodes if node is not union]
        if union.exclusive and not self._disjoint(union, rest):
            self._reader.warn(union.path, "oneOf is taken as anyOf, since its options may overlap")
        rest += self._for_each_option(union, rest)
        rules = []
        for option in union.options:
            rules.append(self.value([*rest, option], [*chosen, union]))
        return list(dict.fromkeys(filter(None, rules)))

    def _for_each_option(self, union: SchemaNode, rest: Nodes) -> list[SchemaNode]:
        """Further conditions for every option of a union, which depend on the other options' keys."""
        if union not in self._shared:
            keys = [[key for it in self._flattened([one]) for key in it.properties] for one in union.options]
            beside = sum(len(node.properties) for node in rest)
            with_keys = sum(map(bool, [*keys, beside]))
            self._shared[union] = shared = []
            if sum(beside + len(each) for each in keys) > _MAX_FIRST_KEYS:
                shared.append(_REQUIRED_FIRST)
            # A value may fit several options of an `anyOf` at once, and then has the keys of them all.
            elif not union.exclusive and with_keys > 1 and not self._disjoint(union, rest):
                others = list(dict.fromkeys(key for each in keys for key in each))
                if len(others) * len(keys) <= _MAX_FIRST_KEYS:
                    shared.append(SchemaNode(other_keys=others))
        return self._shared[union]

    def _disjoint(self, union: SchemaNode, rest: Nodes) -> bool:
        """llguidance takes a `oneOf` only if it can prove that no value fits two options."""
        beside = [node for node in rest if not node.options]
        options = [self._summary([*beside, *self._flattened([it])], _SUMMARY_DEPTH) for it in union.options]
        self._count_steps(len(options) ** 2 // 100)
        return not self._reader.error_in({"oneOf": options})

    def _summary(self, nodes: Nodes, depth: int) -> Json:
        """A schema without references that every value of the nodes fits. It has what tells options apart."""

        def below(node: SchemaNode) -> Json:
            return self._summary(self._flattened([node]), depth - 1)

        parts: list[Json] = [{}]
        for node in nodes if depth else ():
            if node.options:
                parts.append({"anyOf": [*map(below, node.options)]})
                continue
            # Below the first level, only required keys are looked at.
            keys = node.properties if depth == _SUMMARY_DEPTH else node.properties.keys() & node.required
            part: Json = {"type": [*scalar_types(node.types), *sorted(node.types & {"array", "object"})]}
            part["properties"] = dict.fromkeys(node.properties, True)
            part["properties"] |= {key: below(node.properties[key]) for key in keys}
            part["required"] = node.required
            if node.additional and not node.additional.types and not node.patterns:
                part["additionalProperties"] = False
            parts.append(part | ({"enum": node.scalar["enum"]} if "enum" in node.scalar else {}))
        return {"allOf": parts}

    def _by_type(self, name: str, nodes: Nodes) -> list[str]:
        if not nodes:
            return [self._leaf({})]
        types = TYPES.intersection(*(node.types for node in nodes))
        if types == TYPES:  # People leave the type out where the other keywords make it plain.
            implied = {"object" for node in nodes if node.properties}
            implied |= {"array" for node in nodes if node.items}
            types = frozenset(implied) or types
        options = [
            self._scalar(scalar_types(types), nodes),
            self._array(nodes) if "array" in types else None,
            self._object(name, nodes) if "object" in types else None,
        ]
        return list(filter(None, options))

    def _leaf(self, schema: Json) -> str:
        body = json_rule(schema)
        self.rules[name := f"j{_short_hash(body)}"] = body
        return name

    def _scalar(self, types: list[str], nodes: Nodes) -> str | None:
        if not types:
            return None
        typed = {"type": types}
        parts = [node.scalar for node in nodes if node.scalar]
        schema = {**typed, "allOf": parts} if len(parts) > 1 else {**typed, **(parts[0] if parts else {})}
        if not parts or not (error := self._reader.error_in_scalar(schema)):
            return self._leaf(schema)
        if "nsatisfiable" in error:
            return None
        self._reader.warn(nodes[0].path, error)
        return self._leaf(typed)

    def _array(self, nodes: Nodes) -> str | None:
        least, most = _limits(nodes, "minItems", "maxItems")
        length = max(len(node.prefix) for node in nodes)
        rules: list[str] = []
        for at in range(length + 1 if most is None else min(length + 1, most)):
            here = [node.prefix[at] if at < len(node.prefix) else node.items for node in nodes]
            if (rule := self.value(filter(None, here))) is None:
                most = at
                break
            rules.append(rule)
        if most is not None and most < least:
            return None
        prefix, rest = rules[:length], rules[length:]
        self._count_steps(max(len(prefix) - least, 0) * len(prefix))
        options = [f" {COMMA} ".join(prefix[:count]) for count in range(least, len(prefix) + 1)]
        if rest:
            items = comma_separated(rest[0], max(least - length, 1), most and most - length)
            options.append(f" {COMMA} ".join([*prefix, items]))
        return " | ".join(f'"[" {option} "]"' for option in options)

    def _object(self, name: str, nodes: Nodes) -> str | None:
        needed = dict.fromkeys(key for node in nodes for key in node.required)
        keys = [key for node in nodes for key in node.properties]
        keys = list(dict.fromkeys([*keys, *needed, *(key for node in nodes for key in node.other_keys)]))
        required: dict[str, str] = {}
        optional: dict[str, str] = {}
        for key in keys:
            self._count_steps(len(nodes))
            if rule := self.value([it for node in nodes for it in self._nodes_of_key(node, key)]):
                (required if key in needed else optional)[key] = rule
            elif key in needed:
                return None
        least, most = _limits(nodes, "minProperties", "maxProperties")
        least, most = (max(least - len(required), 0), None if most is None else most - len(required))
        # A small model that may add keys never stops. An object without them still fits the schema.
        closed = any(node.lists_keys for node in nodes) and least <= len(optional)
        closed &= not any(node.additional or node.hides_keys for node in nodes)
        unnamed = self._unnamed(name, nodes, keys, closed=closed)
        if (most is not None and most < least) or (not unnamed and len(optional) < least):
            return None
        if most == 0:
            optional, unnamed, most = {}, [], None
        members = ObjectMembers(required, optional, unnamed, least, most)
        order: RequiredOrder = "first" if _REQUIRED_FIRST in nodes else self._order
        body, rules, untracked = write_object(name, members, order)
        if untracked:
            self.notes.append(f"at {nodes[-1].path[:200]}, the last {untracked} optional keys may come twice")
        self.rules |= rules
        return body

    def _nodes_of_key(self, node: SchemaNode, key: str) -> list[SchemaNode]:
        found = [node.properties[key]] if key in node.properties else []
        found += [it for regex, it in node.patterns.items() if self._fits({"pattern": regex}, {"const": key})]
        return found or ([node.additional] if node.additional else [])

    def _fits(self, *parts: Json) -> bool:
        """Whether some string may fit all the parts."""
        self._count_steps(20)
        return "nsatisfiable" not in self._reader.error_in({"type": "string", "allOf": list(parts)})

    def _unnamed(self, name: str, nodes: Nodes, keys: Sequence[str], *, closed: bool) -> list[str]:
        """The members whose keys the model chooses: those of each pattern, and then those of none."""
        patterns = list(dict.fromkeys(pattern for node in nodes for pattern in node.patterns))
        for first, second in combinations(patterns, 2):
            if self._fits({"pattern": first}, {"pattern": second}):
                pair = json.dumps([first, second])[:200]
                self._reader.warn(nodes[-1].path, f"a key that fits both of {pair} cannot be written")
        if names := [node.names for node in nodes if node.names]:
            if not keys and not patterns:
                key = self.value([*names, _STRING])
                value = self.value(node.additional for node in nodes if node.additional)
                return [f'{key} ": " {value}'] if key and value else []
            self._reader.warn(nodes[-1].path, "propertyNames is not supported beside named keys or patterns")
        members = []
        for number, pattern in enumerate([*patterns, *([] if closed else [None])]):
            here = [
                node.patterns.get(pattern, node.additional) if pattern is not None else node.additional
                for node in nodes
            ]
            if value := self.value(filter(None, here)):
                terms = [_PLAIN_KEY if patterns else _ANY_KEY]
                terms += [f"{'' if it == pattern else '~'}{search_regex(it)}" for it in patterns]
                named = f" & ~({' | '.join(map(key_string, keys))})" if keys else ""
                self.rules[key := f"{name}u{number}".upper()] = f'"\\"" ({" & ".join(terms)}) "\\""{named}'
                members.append(f'{key} ": " {value}')
        return members


def _limits(nodes: Nodes, lower: str, upper: str) -> tuple[int, int | None]:
    least = max(node.counts.get(lower, 0) for node in nodes)
    if least > MAX_ITEMS:
        raise ValueError(f"{lower} is over {MAX_ITEMS}")
    most = min(node.counts.get(upper, MAX_ITEMS + 1) for node in nodes)
    return least, None if most > MAX_ITEMS else most
