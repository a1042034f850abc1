"""Schemas that are right, in the ways that generators and people write them."""

import json
import sys

import jsonschema
import pytest

from support.checkpoints import write_tokenizer
from tercet_core.constraint import Constraint, GrammarError, Lexicon
from tercet_gateway.errors import RequestError
from tercet_gateway.text.calls import Schema
from tercet_gateway.text.schemas import enforceable

END = 2
NUMBER = {"type": "integer"}
A, BOTH = {"a": 1}, {"a": 1, "b": 2}


@pytest.fixture(scope="module")
def lexicon(tmp_path_factory):
    write_tokenizer(folder := tmp_path_factory.mktemp("text"), 300)
    (folder / "config.json").write_text(json.dumps({"eos_token_id": END}))
    return Lexicon(folder, 320)


def fields(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


def can_write(lexicon, enforced, value):
    tokens = lexicon.tokenizer.tokenize_str(json.dumps(value))
    try:
        return Constraint(lexicon, f"start: %json {enforced.text}", [END], tokens).allows(END)
    except GrammarError:
        return False


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        (fields(a=NUMBER, b=NUMBER) | {"anyOf": [{"properties": {"a": {"const": n}}} for n in (1, 2)]}, BOTH),
        ({"properties": {"a": NUMBER, "b": NUMBER}, "anyOf": [fields(a=NUMBER)]}, BOTH),
        (fields(a=NUMBER) | {"$ref": "#/$defs/b", "$defs": {"b": fields(b=NUMBER)}}, BOTH),
        (fields(a=NUMBER) | {"const": BOTH}, BOTH),
        (fields(a=NUMBER) | {"type": ["object", "null"]}, A),
        (fields(a=NUMBER) | {"$schema": "http://json-schema.org/schema#"}, A),
        (fields(a=NUMBER | {"minimum": -(2**63), "maximum": 2**63 - 1}), A),
        (fields(a={"type": "number", "exclusiveMinimum": 0, "maximum": sys.float_info.max}), A),
    ],
)
def test_it_is_enforced_and_loses_none_of_its_fields(lexicon, schema, value):
    jsonschema.validate(value, schema, jsonschema.Draft202012Validator)
    enforced = enforceable(Schema(schema, "it", strict=True), arguments=True)
    assert can_write(lexicon, enforced, value)
    assert not can_write(lexicon, enforced, value | {"a": "text"})


def test_the_parts_of_a_plain_union_get_no_other_fields(lexicon):
    enforced = enforceable(Schema({"anyOf": [fields(a=NUMBER), {"type": "null"}], "title": "Maybe"}, "it"))
    assert can_write(lexicon, enforced, A) and not can_write(lexicon, enforced, BOTH)


@pytest.mark.parametrize(
    "part", [NUMBER | {"multipleOf": 2**40}, {"patternProperties": {"^x": NUMBER, "^xy": NUMBER}}]
)
def test_a_value_that_cannot_be_enforced_is_a_warning_unless_strict(part):
    assert "only in part" in enforceable(Schema(fields(a=part), "it")).warning
    with pytest.raises(RequestError, match="cannot be enforced"):
        enforceable(Schema(fields(a=part), "it", strict=True))
