"""The JSON types that a schema allows at each place, for reading values that are written without quotes."""

from collections.abc import Callable, Iterable, Sequence
from functools import cached_property

from tercet_gateway.text.grammar.dialects import TYPES
from tercet_gateway.text.grammar.schema_reader import SchemaNode

_MAX_DEPTH = 50
_ANYTHING = SchemaNode()
_NOTHING = SchemaNode(types=frozenset())


class SchemaTypes:
    """A `ValueTypes`. It may allow more types than the schema does, but never fewer."""

    def __init__(self, node: SchemaNode | None = None) -> None:
        self._node = node or _ANYTHING

    @cached_property
    def types(self) -> frozenset[str]:
        known: dict[SchemaNode, frozenset[str]] = {}

        def of(node: SchemaNode, depth: int) -> frozenset[str]:
            if node not in known and depth < _MAX_DEPTH:
                known[node] = TYPES  # For a node that refers to itself.
                found = node.types.intersection(*(of(part, depth + 1) for part in node.parts))
                if node.options:
                    found &= frozenset[str]().union(*(of(it, depth + 1) for it in node.options))
                known[node] = found
            return known.get(node, TYPES)

        return of(self._node, 0)

    @cached_property
    def named_keys(self) -> set[str]:
        return {key for node in self._reachable() for key in (*node.properties, *node.required)}

    @cached_property
    def listed_strings(self) -> set[str]:
        return {it for node in self._reachable() for it in node.scalar.get("enum", ()) if isinstance(it, str)}

    def _reachable(self) -> set[SchemaNode]:
        seen, pending = {self._node}, [self._node]
        while pending:
            node = pending.pop()
            pending += (new := {*node.parts, *node.options} - seen)
            seen |= new
        return seen

    def of_member(self, key: str) -> "SchemaTypes":
        def child(node: SchemaNode) -> SchemaNode | None:
            if key in node.properties or not node.patterns:
                return node.properties.get(key, node.additional)
            return SchemaNode(options=[*node.patterns.values(), *filter(None, [node.additional])])

        return self._within("object", child)

    def of_item(self, index: int) -> "SchemaTypes":
        return self._within("array", lambda it: it.prefix[index] if index < len(it.prefix) else it.items)

    def _within(self, container: str, child: Callable[[SchemaNode], SchemaNode | None]) -> "SchemaTypes":
        """The same parts and options, each replaced by what it says of that child."""
        known: dict[SchemaNode, SchemaNode] = {}

        def each(nodes: Iterable[SchemaNode], depth: int) -> list[SchemaNode]:
            return [of(node, depth + 1) for node in nodes]

        def of(node: SchemaNode, depth: int) -> SchemaNode:
            if container not in node.types:
                return _NOTHING
            if node not in known and depth < _MAX_DEPTH:
                known[node] = made = SchemaNode()
                made.parts = [*filter(None, [child(node)]), *each(node.parts, depth)]
                made.options = _informative(each(node.options, depth))
            return known.get(node, _ANYTHING)

        return SchemaTypes(of(self._node, 0))


def _informative(options: Sequence[SchemaNode]) -> list[SchemaNode]:
    """An option that does not name a key would allow it any type, but its grammar does not have that key."""
    named = [it for it in options if it.parts or it.options]
    return named or list(options)
