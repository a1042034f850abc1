"""The CRDs, from the pydantic models.

pydantic writes JSON Schema; Kubernetes wants the structural subset of OpenAPI, with no references and no
unions. The checks themselves come from the models, so this only changes the form.
"""

from typing import Any

from pydantic import BaseModel

from tercet_core.engines.registry import ENGINE_RULES
from tercet_core.resources.accelerator import ACCELERATOR_PLURAL, AcceleratorClass
from tercet_core.resources.base import GROUP, VERSION
from tercet_core.resources.pool import POOL_PLURAL, InferencePool
from tercet_core.resources.scaling import SCALABLE_ROLES
from tercet_core.resources.status import DEFAULT_STATUS

Schema = dict[str, Any]

AGE = {"name": "Age", "type": "date", "jsonPath": ".metadata.creationTimestamp"}
READY = '.status.conditions[?(@.type=="Ready")]'


def crds() -> list[Schema]:
    pool_columns = [
        column("Ready", f"{READY}.status"),
        column("Reason", f"{READY}.reason"),
        *(column(role.title(), f".status.{role}.summary") for role in (*SCALABLE_ROLES, "gateway")),
        column("Endpoint", ".status.endpoint"),
        AGE,
    ]
    accelerator_columns = [
        column("Resource", ".spec.scheduling.resourceName"),
        column("Backend", ".spec.scheduling.backend"),
        AGE,
    ]
    return [
        crd(InferencePool, POOL_PLURAL, "Namespaced", pool_columns, shortNames=["tpool"]),
        crd(AcceleratorClass, ACCELERATOR_PLURAL, "Cluster", accelerator_columns),
    ]


def column(name: str, path: str) -> dict[str, str]:
    return {"name": name, "type": "string", "jsonPath": path}


def crd(
    model: type[BaseModel], plural: str, scope: str, columns: list[dict[str, str]], **more_names: list[str]
) -> Schema:
    kind = model.__name__
    version: Schema = {"name": VERSION, "served": True, "storage": True, "additionalPrinterColumns": columns}
    if "status" in model.model_fields:
        version["subresources"] = {"status": {}}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{plural}.{GROUP}"},
        "spec": {
            "group": GROUP,
            "scope": scope,
            "names": {"kind": kind, "plural": plural, "singular": kind.lower(), **more_names},
            "versions": [version | {"schema": {"openAPIV3Schema": root_schema(model)}}],
        },
    }


def root_schema(model: type[BaseModel]) -> Schema:
    source = model.model_json_schema()
    schema = structural(source, source.pop("$defs"))
    name = schema["properties"]["metadata"]["properties"]["name"]
    # The API server describes these three itself, and lets a schema restrict only the name.
    schema["properties"] |= {
        "apiVersion": {"type": "string"},
        "kind": {"type": "string"},
        "metadata": {"type": "object"},
    }
    if model is InferencePool:
        schema["properties"]["status"]["default"] = DEFAULT_STATUS.model_dump(
            by_alias=True, exclude_defaults=True
        )
        spec = schema["properties"]["spec"]
        spec.setdefault("x-kubernetes-validations", []).extend(rule.to_schema() for rule in ENGINE_RULES)
        limit, pattern = name["maxLength"], name["pattern"]
        schema["x-kubernetes-validations"] = [
            {
                "rule": f"size(self.metadata.name) <= {limit} && self.metadata.name.matches('{pattern}')",
                "message": f"metadata.name names Services, so it must have at most {limit} lower-case "
                "letters, digits and '-', start with a letter and not end with '-'",
            }
        ]
    return schema


def structural(source: Schema, definitions: Schema) -> Schema:
    schema = inline(source, definitions)
    schema.pop("title", None)
    if not isinstance(schema.get("default"), str | int):
        schema.pop("default", None)
    if "const" in schema:
        schema["enum"] = [schema.pop("const")]
    if "properties" in schema:
        schema["properties"] = {name: structural(s, definitions) for name, s in schema["properties"].items()}
    if isinstance(schema.get("additionalProperties"), bool):
        del schema["additionalProperties"]
    for key in ("items", "additionalProperties"):
        if key in schema:
            schema[key] = structural(schema[key], definitions)
    return dict(sorted(schema.items()))


def inline(source: Schema, definitions: Schema) -> Schema:
    """A copy with the reference, or the one member of an optional value, in its place."""
    schema = dict(source)
    if "anyOf" in schema:
        (member,) = (member for member in schema.pop("anyOf") if member != {"type": "null"})
        return inline(member, definitions) | schema
    if "$ref" in schema:
        return inline(definitions[schema.pop("$ref").rpartition("/")[2]], definitions) | schema
    return schema
