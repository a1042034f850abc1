"""Combines a schema's nodes: the parts of an `allOf`, and each option of a union with what is beside it."""

from collections.abc import Iterable, Sequence

from tercet_gateway.text.grammar.dialects import Json
from tercet_gateway.text.grammar.schema_reader import SchemaNode, SchemaReader, scalar_types

_SPARE_STEPS = 40_000
"""A schema may take a step for each of its characters, and this many more. Unions within `allOf` multiply."""
_MAX_FIRST_KEYS = 1500
"""llguidance tracks at most 2,000 alternatives at once. A wider union begins with its required keys."""
REQUIRED_FIRST = SchemaNode(required_first=True)
_SUMMARY_DEPTH = 4

Nodes = Sequence[SchemaNode]


class NodeCombiner:
    """Bounds the work on one schema, and raises ValueError past that."""

    def __init__(self, reader: SchemaReader, characters: int) -> None:
        self._reader = reader
        self._shared: dict[SchemaNode, list[SchemaNode]] = {}
        self._steps_left = _SPARE_STEPS + characters

    def flattened(self, given: Iterable[SchemaNode]) -> list[SchemaNode]:
        found: dict[SchemaNode, None] = {}
        pending = list(given)[::-1]
        while pending:
            if (node := pending.pop()) not in found:
                found[node] = None
                pending += node.parts[::-1]
        self.count_steps(len(found) + 1)
        return [node for node in found if node.constrains]

    def count_steps(self, steps: int) -> None:
        self._steps_left -= steps
        if self._steps_left < 0:
            raise ValueError("its parts combine in too many ways")

    def beside_options(self, union: SchemaNode, nodes: Nodes) -> list[SchemaNode]:
        """What a value must fit, whichever option of the union it takes."""
        rest = [node for node in nodes if node is not union]
        if union.exclusive and not self._disjoint(union, rest):
            self._reader.warn(union.path, "oneOf is taken as anyOf, since its options may overlap")
        return rest + self._for_each_option(union, rest)

    def _for_each_option(self, union: SchemaNode, rest: Nodes) -> list[SchemaNode]:
        """Further conditions for every option of a union, which depend on the other options' keys."""
        if union not in self._shared:
            keys = [[key for it in self.flattened([one]) for key in it.properties] for one in union.options]
            beside = sum(len(node.properties) for node in rest)
            with_keys = sum(map(bool, [*keys, beside]))
            self._shared[union] = shared = []
            if sum(beside + len(each) for each in keys) > _MAX_FIRST_KEYS:
                shared.append(REQUIRED_FIRST)
            # A value may fit several options of an `anyOf` at once, and then has the keys of them all.
            elif not union.exclusive and with_keys > 1 and not self._disjoint(union, rest):
                others = list(dict.fromkeys(key for each in keys for key in each))
                if len(others) * len(keys) <= _MAX_FIRST_KEYS:
                    shared.append(SchemaNode(other_keys=others))
        return self._shared[union]

    def _disjoint(self, union: SchemaNode, rest: Nodes) -> bool:
        """llguidance takes a `oneOf` only if it can prove that no value fits two options."""
        beside = [node for node in rest if not node.options]
        options = [self._summary([*beside, *self.flattened([it])], _SUMMARY_DEPTH) for it in union.options]
        self.count_steps(len(options) ** 2 // 100)
        return not self._reader.error_in({"oneOf": options})

    def _summary(self, nodes: Nodes, depth: int) -> Json:
        """A schema without references that every value of the nodes fits. It has what tells options apart."""

        def below(node: SchemaNode) -> Json:
            return self._summary(self.flattened([node]), depth - 1)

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
