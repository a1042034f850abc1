"""Every field, from the CRDs, so that the manual says what `kubectl explain` says."""

from collections.abc import Iterator
from typing import Any

from crd_schemas import crds
from manual.markdown import code, table

Schema = dict[str, Any]
Field = tuple[str, bool, Schema]
"""A field's name, whether it is required, and its schema."""

# Kubernetes' own types, which its manual describes.
_NOT_EXPANDED = ("valueFrom", "tolerations", "resources")


def tables() -> dict[str, str]:
    return {crd["spec"]["names"]["kind"]: "\n\n".join(_parts(crd)) for crd in crds()}


def _parts(crd: Schema) -> Iterator[str]:
    schema = crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"]
    scope = "namespaced" if crd["spec"]["scope"] == "Namespaced" else "cluster-scoped"
    yield f"{schema['description']} It is {scope}."
    yield from (f"{rule['message']}." for rule in schema.get("x-kubernetes-validations", []))
    for section in ("spec", "status"):
        if section in schema["properties"]:
            yield f"### {section}"
            rows = _rows(_fields(schema["properties"][section]), "", printed=[])
            yield table(("Field", "Type", "Default", "Meaning"), rows)


def _fields(parent: Schema) -> list[Field]:
    parent = parent.get("items", parent)
    required = parent.get("required", [])
    return [(name, name in required, it) for name, it in parent.get("properties", {}).items()]


def _rows(fields: list[Field], prefix: str, printed: list[tuple[str, Field]]) -> Iterator[list[str]]:
    """Describes each field once. `printed` collects the fields so far, each with its parent's path."""
    for field in fields:
        name, required, schema = field
        printed.append((prefix.removesuffix("."), field))
        new = [] if name in _NOT_EXPANDED else _fields(schema)
        repeated: dict[str, list[str]] = {}
        for parent, earlier in printed:
            if earlier in new:
                new.remove(earlier)
                repeated.setdefault(parent, []).append(code(earlier[0]))
        also = (f"Fields as in {code(it)}: {', '.join(names)}." for it, names in repeated.items())
        default = "required" if required else code(schema.get("default"))
        yield [code(prefix + name), _type(schema), default, " ".join([schema["description"], *also])]
        yield from _rows(new, f"{prefix}{name}{'[]' if 'items' in schema else ''}.", printed)


def _type(field: Schema) -> str:
    if "enum" in field:
        return ", ".join(map(code, field["enum"]))
    if "x-kubernetes-int-or-string" in field:
        return "quantity"
    if "minimum" in field:
        return f"{field['minimum']:,} to {field['maximum']:,}"
    return "list" if field["type"] == "array" else str(field["type"])
