"""Schemas in the ways that generators and people write them."""

import copy
import random
import sys
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest

from support.grammars import SchemaGrammar
from tercet_gateway.types.errors import RequestError

NUMBER, TEXT = {"type": "integer"}, {"type": "string"}
A, BOTH = {"a": 1}, {"a": 1, "b": 2}
SIZE = {"$ref": "#/$defs/size"}


def fields(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


def around(part):
    return fields(a=part, b=NUMBER) | {"$defs": {"size": {"$anchor": "size", "enum": ["s", "m"]}}}


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        (fields(a=NUMBER, b=NUMBER) | {"anyOf": [{"properties": {"a": {"const": n}}} for n in (1, 2)]}, BOTH),
        ({"properties": {"a": NUMBER, "b": NUMBER}, "anyOf": [fields(a=NUMBER)]}, BOTH),
        (fields(a=NUMBER) | {"$ref": "#/$defs/b", "$defs": {"b": fields(b=NUMBER)}}, BOTH),
        (fields(a=NUMBER) | {"const": BOTH}, BOTH),
        (fields(a=NUMBER) | {"required": ["a", "b"]}, BOTH),
        (fields(a=NUMBER) | {"minProperties": 2}, BOTH),
        (fields(a=NUMBER) | {"type": ["object", "null"]}, A),
        (fields(a=NUMBER) | {"$schema": "http://json-schema.org/schema#"}, A),
        (fields(a=NUMBER | {"minimum": -(2**63), "maximum": 2**63 - 1}), A),
        (fields(a={"type": "number", "exclusiveMinimum": 0, "maximum": sys.float_info.max}), A),
    ],
)
def test_it_is_enforced_and_loses_none_of_its_fields(schema, value):
    jsonschema.validate(value, schema, jsonschema.Draft202012Validator)
    grammar = SchemaGrammar(schema, strict=True, arguments=True)
    assert grammar.allows(value) and not grammar.allows(value | {"a": "text"})


def test_the_parts_of_a_plain_union_get_no_other_fields():
    grammar = SchemaGrammar({"anyOf": [fields(a=NUMBER), {"type": "null"}], "title": "Maybe"})
    assert grammar.allows(A) and not grammar.allows(BOTH)


UNSET = dict.fromkeys(
    ["any_of", "const", "default", "enum", "format", "items", "nullable", "required", "$ref"]
)
LOOSE = [
    (TEXT | {"nullable": True}, ["x", None], [1]),
    (TEXT | {"x-nullable": True, "enum": ["x"]}, ["x", None], ["y"]),
    (SIZE | {"nullable": True}, ["s", None], ["x"]),
    ({"allOf": [SIZE], "nullable": "true"}, ["s", None], ["x"]),
    ({"anyOf": [SIZE, NUMBER], "nullable": True}, ["s", 1, None], ["x"]),
    ({"type": "array", "items": fields(a=NUMBER) | {"nullable": True}}, [[None, A]], [None]),
    (TEXT | {"nullable": False, "default": None}, ["x"], [None]),
    (UNSET | {"type": "STRING", "max_length": "2"}, ["xy"], [None, "xyz"]),
    (TEXT | {"pattern": r'^[^"][^\\][^-a]$'}, ["abc", '\\"b'], ['"bc', "a\\c", "ab-"]),
    ({"allOf": [SIZE, {"nullable": True, "title": "Size"}]}, ["s", None], ["x"]),
    (UNSET | {"any_of": [SIZE, NUMBER]}, ["s", 1], [None]),
    ({"const": None, "default": None}, [None], [1]),
    ({"enum": [None, 1]}, [None, 1], [2]),
    ({"type": ["String", None]}, ["x", None], [1]),
    ({"type": "float", "minimum": "0.5", "maximum": None}, [0.75, 3], [0, "1"]),
    ({"type": "int", "format": "int32", "maximum": "9"}, [9], [10, 1.5]),
    ({"type": "dict", "properties": {"a": "bool"}, "required": "a"}, [{"a": True}], [{}, A]),
    ({"anyOf": [{}, {"type": "null"}]}, [A, None], []),
    (TEXT | {"oneOf": [{"const": str(number), "title": "Code"} for number in range(300)]}, ["299"], ["300"]),
    ({"type": "any"}, [1, "x", [A], None], []),
    ({"type": "Optional[List[int]]"}, [[1], None], [["x"], 1]),
    ({"type": "str, optional"}, ["x"], [1]),
    ({"type": "string | number"}, ["x", 1.5], [None]),
    ({"type": "tuple", "items": {"type": "double"}, "minItems": 1.0}, [[1.5]], [[], ["x"]]),
    ({"type": "INTEGER", "format": "enum", "enum": ["10", "20"]}, [10], ["10", 15]),
    (NUMBER | {"minimum": 1, "exclusiveMinimum": True, "maximum": 3, "exclusiveMaximum": False}, [3], [1]),
    ({"properties": {"a": NUMBER | {"required": True}, "b": {"required": False}}}, [A], [{"b": 1}, 1]),
    ({"type": "array", "items": [NUMBER, TEXT], "additionalItems": False}, [[1, "x"]], [["x"], [1, "x", 2]]),
    ({"type": "array", "items": TEXT, "uniqueItems": False, "maxItems": 2**53 - 1}, [["x", "x"]], [[1]]),
    ({"type": "object", "properties": []}, [A], [[]]),
    ({"anyOf": [{"not": {}}, TEXT]}, ["x"], [1]),
    ({"type": "object", "propertyNames": TEXT, "additionalProperties": NUMBER}, [BOTH], [{"a": "x"}]),
    ({"type": "object", "propertyNames": SIZE}, [{"s": 1}], [A]),
    ({"$ref": "#/properties/b"}, [1], ["x"]),
    ({"$ref": "#size"}, ["m"], ["x"]),
    ({"$id": "List", "type": "array", "items": {"$ref": "List"}}, [[[], [[]]]], [[1]]),
    ({"$id": "inner", "$defs": {"size": NUMBER}, **SIZE}, [1], ["s"]),
]


@pytest.mark.parametrize(("part", "right", "wrong"), LOOSE)
@pytest.mark.parametrize("strict", [False, True])
def test_a_loose_form_has_its_evident_meaning(part, right, wrong, strict):
    grammar = SchemaGrammar(around(part), strict=strict, arguments=True)
    assert grammar.warning is None
    assert [it for it in right + wrong if grammar.allows({"a": it, "b": 1})] == right


def test_names_and_values_are_not_taken_for_keywords():
    names = ["type", "nullable", "required", "$ref", "properties", "min_items", "not", "const"]
    literal = {"type": "float", "nullable": True, "required": None}
    schema = fields(**dict.fromkeys(names, NUMBER), a={"const": literal}) | {"default": {"$ref": "nowhere"}}
    grammar, value = SchemaGrammar(schema), dict.fromkeys(names, 1) | {"a": literal}
    assert grammar.warning is None and grammar.allows(value) and not grammar.allows(None)
    assert not any(grammar.allows(value | {name: None}) for name in value)


@pytest.mark.parametrize(
    ("part", "value"),
    [
        ({"$ref": "#/$defs/missing"}, [A]),
        ({"$ref": "#/required/9"}, 1),
        ({"$ref": "https://schemas.invalid/size.json"}, "x"),
        (fields(a=NUMBER) | {"allOf": [{"$ref": "base.json"}]}, BOTH),
        (fields(a=NUMBER) | {"if": fields(a={"const": 1}), "then": fields(b=NUMBER)}, BOTH),
        ({"type": "Widget"}, A),
        (["a", "list"], 1),
        (NUMBER | {"minimum": "low"}, 1),
        (NUMBER | {"multipleOf": 2**40}, 0),
        (TEXT | {"minLength": 3, "maxLength": 1}, "x"),
        (TEXT | {"pattern": "^(?!_)", "format": "colour"}, "x"),
        (TEXT | {"enum": []}, "x"),
        ({"type": "array", "items": TEXT, "enum": ["x", "y"]}, ["x"]),
        ({"type": "array", "uniqueItems": True, "minItems": -1}, [1]),
        ({"type": "array", "minItems": 2, "maxItems": 1}, [1]),
        ({"oneOf": [NUMBER, {"minimum": 0}]}, -1),
        ({"patternProperties": {"^x": NUMBER, "^xy": NUMBER}}, {"xa": 1}),
        ({"patternProperties": {"^(?!_)": NUMBER}, "additionalProperties": False}, A),
    ],
)
def test_what_cannot_be_enforced_frees_only_its_own_value_and_is_an_error_if_strict(part, value):
    grammar = SchemaGrammar(around(part), arguments=True)
    assert "it is enforced only in part: at #/properties/a" in grammar.warning
    assert grammar.allows({"a": value, "b": 1})
    assert not grammar.allows({"a": value, "b": "x"}) and not grammar.allows({"a": value})
    with pytest.raises(RequestError, match="it cannot be enforced: at #/properties/a"):
        SchemaGrammar(around(part), strict=True)


@pytest.mark.parametrize("schema", [TEXT, fields(a=False), fields(a={"$ref": "#"}, b=False)])
def test_a_tool_that_no_object_fits_takes_any_unless_it_is_strict(schema):
    grammar = SchemaGrammar(schema, arguments=True)
    assert "takes any object" in grammar.warning and grammar.allows(A) and not grammar.allows("x")
    with pytest.raises(RequestError, match="cannot be enforced"):
        SchemaGrammar(schema, strict=True, arguments=True)


def test_a_schema_past_the_size_limit_is_refused_even_for_a_tool():
    with pytest.raises(RequestError, match="it is over 1 MiB"):
        SchemaGrammar({"title": "x" * 2**20}, arguments=True)


def test_pydantics_tagged_unions_and_recursive_models_are_enforced_in_full():
    class Leaf(pydantic.BaseModel):
        kind: Literal["leaf"]
        span: tuple[int, str] | None = None

    class Branch(pydantic.BaseModel):
        kind: Literal["branch"]
        children: "dict[str, Annotated[Leaf | Branch, pydantic.Field(discriminator='kind')]]"

    grammar = SchemaGrammar(Branch.model_json_schema(), strict=True)
    leaf = {"span": [1, "x"], "kind": "leaf"}
    assert grammar.allows({"kind": "branch", "children": {"x": leaf}})
    assert not grammar.allows({"kind": "branch", "children": {"x": leaf | {"kind": "branch"}}})


def test_no_damage_to_a_tools_schema_is_an_error():
    rng = random.Random(0)
    junk = [None, True, False, -1, 0, 1.5, 10**400, "", "x", "#", "[", "NaN", [], [[]], [None], {}, A, TEXT]
    keywords = """type properties required items prefixItems additionalProperties patternProperties enum const
        $ref $id $schema $defs $anchor anyOf oneOf allOf not nullable minimum exclusiveMaximum multipleOf
        minLength pattern format minItems maxItems minProperties maxProperties propertyNames""".split()  # noqa: SIM905
    for _ in range(400):
        schema = copy.deepcopy(around(rng.choice(LOOSE)[0]))
        for _ in range(3):
            node = schema
            while (inner := [it for it in node.values() if isinstance(it, dict)]) and rng.random() < 0.7:
                node = rng.choice(inner)
            node[rng.choice(keywords)] = copy.deepcopy(rng.choice(junk))
        text = SchemaGrammar(schema, arguments=True).sample(rng, 60)
        assert text is None or text.startswith("{"), schema
