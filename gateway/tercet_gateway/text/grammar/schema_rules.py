"""Writes the Lark rules for a schema's nodes.

llguidance compiles JSON schemas itself, but with one order for an object's keys. A model that begins with a
later key then cannot write the earlier optional ones. So objects, arrays and unions are written here, and
only scalars are left to llguidance. Each rule stands for a set of nodes that one value must all fit.
"""

import json
from collections.abc import Iterable, Sequence
from itertools import combinations

from tercet_gateway.text.call_format import ITEM, KEY, ValueForm
from tercet_gateway.text.grammar.combiner import REQUIRED_FIRST, NodeCombiner, Nodes
from tercet_gateway.text.grammar.dialects import TYPES, Json
from tercet_gateway.text.grammar.lark import comma_separated, search_regex, short_hash, string
from tercet_gateway.text.grammar.notation import JSON, Syntax
from tercet_gateway.text.grammar.object_rules import ObjectMembers, RequiredOrder, write_object
from tercet_gateway.text.grammar.scalar_rules import ScalarRuleWriter
from tercet_gateway.text.grammar.schema_reader import SchemaNode, SchemaReader, scalar_types

MAX_NESTED = 150
"""Bounds the stack, here and in llguidance, since references nest deeper than the schema's JSON."""
MAX_ITEMS = 1 << 20
_STRING = SchemaNode(types=frozenset({"string"}))
_ANYTHING = SchemaNode("#")


class SchemaRuleWriter:
    """Writes one schema's rules. Their names are hashes, so that the rules of two schemas never clash."""

    def __init__(self, reader: SchemaReader, text: str, syntax: Syntax, *, in_order: bool) -> None:
        """`text` is everything that the rules depend on, apart from `in_order` and the syntax."""
        self.rules: dict[str, str] = {}
        self.notes: list[str] = []
        """Worth a warning, although every output fits the schema."""
        self._reader = reader
        self._syntax = syntax
        self._combiner = NodeCombiner(reader, len(text))
        self._scalars = ScalarRuleWriter(reader, syntax, self.rules)
        self._forms: dict[SchemaNode, ValueForm] = {}
        """Nodes that stand for the tags around a value, and narrow it to their types."""
        if syntax.tags:
            self._forms = {SchemaNode("#", it.types): it for it in syntax.tags.forms}
        self._arguments = SchemaNode("#", frozenset({"object"}))
        self._prefix = f"s{short_hash(f'{in_order} {text}')}"
        self._order: RequiredOrder = "listed" if in_order else "any"
        self._names: dict[tuple[frozenset[SchemaNode], ...], str | None] = {}
        self._unfinished: dict[str, bool] = {}
        """The rules that are being written, and whether each has been referred to from within."""

    def arguments(self, node: SchemaNode, *, takes_none: bool) -> str | None:
        """The rule for a tool's arguments, which are always an object."""
        self._arguments.lists_keys = takes_none
        return self.value([self._arguments, node])

    def value(self, given: Iterable[SchemaNode], chosen: Nodes = ()) -> str | None:
        """The rule for a value that fits all the nodes, or None. `chosen` has the unions already expanded."""
        nodes = [node for node in self._combiner.flattened(given) if node not in chosen]
        key = frozenset(nodes), frozenset(chosen)
        if key in self._names:
            if (known := self._names[key]) in self._unfinished:
                self._unfinished[known] = True
            return known
        if len(self._unfinished) >= MAX_NESTED:
            self._reader.warn(nodes[0].path if nodes else "#", f"it is within over {MAX_NESTED} others")
            return self._scalars.leaf({}) if self._syntax == JSON else None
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

    def _union(self, union: SchemaNode, nodes: Nodes, chosen: Nodes) -> list[str]:
        rest, rules = self._combiner.beside_options(union, nodes), []
        for option in union.options:
            rules.append(self.value([*rest, option], [*chosen, union]))
        return list(dict.fromkeys(filter(None, rules)))

    def _by_type(self, name: str, nodes: Nodes) -> list[str]:
        if not nodes and self._syntax == JSON:
            return [self._scalars.leaf({})]
        form = next((self._forms[node] for node in nodes if node in self._forms), None)
        nodes = [node for node in nodes if node not in self._forms] or [_ANYTHING]
        types = TYPES.intersection(*(node.types for node in nodes))
        if types == TYPES:  # People leave the type out where the other keywords make it plain.
            implied = {"object" for node in nodes if node.properties}
            implied |= {"array" for node in nodes if node.items}
            types = frozenset(implied) or types
        types &= form.types if form else TYPES
        options = [
            self._scalars.write(scalar_types(types), nodes, form),
            self._array(nodes) if "array" in types else None,
            self._object(name, nodes) if "object" in types else None,
        ]
        return list(filter(None, options))

    def _array(self, nodes: Nodes) -> str | None:
        least, most = _limits(nodes, "minItems", "maxItems")
        length = max(len(node.prefix) for node in nodes)
        rules: list[str] = []
        for at in range(length + 1 if most is None else min(length + 1, most)):
            here = [node.prefix[at] if at < len(node.prefix) else node.items for node in nodes]
            if (rule := self._element([*filter(None, here)])) is None:
                most = at
                break
            rules.append(rule)
        if most is not None and most < least:
            return None
        prefix, rest = rules[:length], rules[length:]
        self._combiner.count_steps(max(len(prefix) - least, 0) * len(prefix))
        marks = self._syntax.array
        options = [f" {marks.comma} ".join(prefix[:count]) for count in range(least, len(prefix) + 1)]
        if rest:
            items = comma_separated(rest[0], max(least - length, 1), most and most - length, marks.comma)
            options.append(f" {marks.comma} ".join([*prefix, items]))
        return " | ".join(f"{marks.opening} {it} {marks.closing}" if it else marks.empty for it in options)

    def _element(self, nodes: Nodes) -> str | None:
        if self._syntax.notation != "tags":
            return self.value(nodes)
        return (value := self._tagged(string(ITEM), nodes)) and f"({string(ITEM)} {value})"

    def _tagged(self, key: str, nodes: Nodes) -> str | None:
        """A value in any form that its types allow, from after its key. `key` is that key's lexeme."""
        options, literal = [], self._syntax.literal
        for place, form in self._forms.items():
            if rule := self.value([*nodes, place]):
                _, repeats_key, rest = form.after_value.partition(KEY)
                end = "" if form.is_raw else literal(form.end)  # A raw string's rule has it already.
                options.append(
                    f"{self._syntax.after_key(form)} {rule} {end} {repeats_key and key} {literal(rest)}"
                )
        if not options:
            return None
        self.rules[name := f"{self._prefix}_{short_hash(str(options))}"] = " | ".join(options)
        return name

    def _object(self, name: str, nodes: Nodes) -> str | None:
        needed = dict.fromkeys(key for node in nodes for key in node.required)
        keys = [key for node in nodes for key in node.properties]
        keys = list(dict.fromkeys([*keys, *needed, *(key for node in nodes for key in node.other_keys)]))
        tagged = bool(self._forms) and (self._arguments in nodes or self._syntax.notation == "tags")
        marks = self._syntax.tagged if tagged and self._arguments in nodes else self._syntax.object
        required: dict[str, str] = {}
        optional: dict[str, str] = {}
        for key in keys:
            self._combiner.count_steps(len(nodes))
            here = [it for node in nodes for it in self._nodes_of_key(node, key)]
            if rule := self._tagged(string(key), here) if tagged else self.value(here):
                (required if key in needed else optional)[key] = rule
            elif key in needed:
                return None
        least, most = _limits(nodes, "minProperties", "maxProperties")
        least, most = (max(least - len(required), 0), None if most is None else most - len(required))
        # A small model that may add keys never stops. An object without them still fits the schema.
        closed = any(node.lists_keys for node in nodes) and least <= len(optional)
        closed &= not any(node.additional or node.hides_keys for node in nodes)
        unnamed = self._unnamed(name, nodes, keys, closed=closed, tagged=tagged)
        if (most is not None and most < least) or (not unnamed and len(optional) < least):
            return None
        if most == 0:
            optional, unnamed, most = {}, [], None
        members = ObjectMembers(required, optional, unnamed, least, most)
        order: RequiredOrder = "first" if REQUIRED_FIRST in nodes else self._order
        body, rules, untracked = write_object(name, members, order, marks)
        if untracked:
            self.notes.append(f"at {nodes[-1].path[:200]}, the last {untracked} optional keys may come twice")
        self.rules |= rules
        return body

    def _nodes_of_key(self, node: SchemaNode, key: str) -> list[SchemaNode]:
        found = [node.properties[key]] if key in node.properties else []
        found += [it for regex, it in node.patterns.items() if self._fits({"pattern": regex}, {"const": key})]
        return found or ([node.additional] if node.additional else [])

    def _fits(self, *parts: Json) -> bool:
        self._combiner.count_steps(20)
        return self._reader.allows_a_string(parts)

    def _unnamed(
        self, name: str, nodes: Nodes, keys: Sequence[str], *, closed: bool, tagged: bool
    ) -> list[str]:
        """The members whose keys the model chooses: those of each pattern, and then those of none."""
        patterns = list(dict.fromkeys(pattern for node in nodes for pattern in node.patterns))
        for first, second in combinations(patterns, 2):
            if self._fits({"pattern": first}, {"pattern": second}):
                pair = json.dumps([first, second])[:200]
                self._reader.warn(nodes[-1].path, f"a key that fits both of {pair} cannot be written")
        marks, conditions = self._syntax.tagged if tagged else self._syntax.object, []
        if names := [node.names for node in nodes if node.names]:
            if keys or patterns:
                self._reader.warn(
                    nodes[-1].path, "propertyNames is not supported beside named keys or patterns"
                )
            elif tagged or self._syntax.notation in ("python", "bare"):
                conditions = self._scalars.key_conditions(self._combiner.flattened(names))
            else:
                key = self.value([*names, _STRING])
                value = self.value(node.additional for node in nodes if node.additional)
                return [f"{key} {marks.colon} {value}"] if key and value else []
        members = []
        for number, pattern in enumerate([*patterns, *([] if closed else [None])]):
            here = [
                node.patterns.get(pattern, node.additional) if pattern is not None else node.additional
                for node in nodes
            ]
            key, given = f"{name}u{number}".upper(), [*filter(None, here)]
            if value := self._tagged(key, given) if tagged else self.value(given):
                terms = [f"{'' if it == pattern else '~'}{search_regex(it)}" for it in patterns]
                named = f" & ~({' | '.join(map(marks.key, keys))})" if keys else ""
                self.rules[key] = self._syntax.chosen_key([*conditions, *terms], tagged=tagged) + named
                members.append(f"{key} {marks.colon} {value}")
        return members


def _limits(nodes: Nodes, lower: str, upper: str) -> tuple[int, int | None]:
    least = max(node.counts.get(lower, 0) for node in nodes)
    if least > MAX_ITEMS:
        raise ValueError(f"{lower} is over {MAX_ITEMS}")
    most = min(node.counts.get(upper, MAX_ITEMS + 1) for node in nodes)
    return least, None if most > MAX_ITEMS else most
