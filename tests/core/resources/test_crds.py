"""The CRDs are structural and documented, and accept what the models accept."""

import json
from pathlib import Path

import jsonschema
import pytest
import yaml

from tercet_core.errors import ManifestError
from tercet_core.manifest import parse_pool

ROOT = Path(__file__).parents[3]
CRDS = {
    crd["spec"]["names"]["kind"]: crd
    for crd in (yaml.safe_load(path.read_bytes()) for path in sorted(ROOT.glob("crds/*.yaml")))
}
ANNOTATION_LIMIT = 262_144


def schema_of(kind):
    return CRDS[kind]["spec"]["versions"][0]["schema"]["openAPIV3Schema"]


def nodes(schema):
    yield schema
    inner = [schema[key] for key in ("items", "additionalProperties") if key in schema]
    for child in [*schema.get("properties", {}).values(), *inner]:
        yield from nodes(child)


@pytest.mark.parametrize("kind", ["InferencePool", "AcceleratorClass"])
def test_a_crd_is_structural_described_and_small(kind):
    for node in nodes(schema_of(kind)):
        assert ("type" in node) != ("x-kubernetes-int-or-string" in node)
        assert not node.keys() & {"$ref", "anyOf", "oneOf", "allOf", "const", "exclusiveMinimum"}
        fields = node.get("properties", {})
        undescribed = {name for name, field in fields.items() if not field.get("description")}
        assert undescribed <= {"apiVersion", "kind", "metadata"}
    assert len(json.dumps(CRDS[kind])) < ANNOTATION_LIMIT / 4


@pytest.mark.parametrize("kind", CRDS)
def test_printer_columns_name_real_fields(kind):
    for column in CRDS[kind]["spec"]["versions"][0]["additionalPrinterColumns"][:-1]:
        node = schema_of(kind)
        for step in column["jsonPath"].replace('[?(@.type=="Ready")]', "").split(".")[1:]:
            node = node.get("items", node)["properties"][step]
        assert node["type"] == column["type"]


def test_pools_have_a_short_name_and_replicas_no_default():
    assert CRDS["InferencePool"]["spec"]["names"]["shortNames"] == ["tpool"]
    roles = schema_of("InferencePool")["properties"]["spec"]["properties"]
    for role in ("prefill", "decode", "gateway"):
        assert "default" not in roles[role]["properties"]["replicas"]


@pytest.mark.parametrize(
    ("spec", "valid"),
    [
        ({}, True),
        ({"models": []}, False),
        ({"models": [{"name": "a b", "source": "x"}]}, False),
        ({"models": [{"name": "a"}]}, False),
        ({"prefill": {"replicas": 0}}, True),
        ({"decode": {"replicas": 0}}, False),
        ({"decode": {"threads": "2"}}, False),
        ({"decode": {"kvCache": {"hot": {"size": "1.5Gi"}}}}, True),
        ({"decode": {"kvCache": {"hot": {"size": 4096}}}}, True),
        ({"decode": {"kvCache": {"hot": {"size": 0}}}}, False),
        ({"decode": {"kvCache": {"hot": {"size": "2GB"}}}}, False),
        ({"decode": {"podTemplate": {"spec": {"anything": 1}}}}, True),
        ({"gateway": {"auth": {"mode": "basic"}}}, False),
    ],
)
def test_the_schema_and_the_models_agree(spec, valid):
    pool = {"metadata": {"name": "demo"}, "spec": {"models": [{"name": "a", "source": "x"}]} | spec}
    assert jsonschema.Draft4Validator(schema_of("InferencePool")).is_valid(pool) == valid
    if valid:
        parse_pool(pool)
    else:
        with pytest.raises(ManifestError):
            parse_pool(pool)
