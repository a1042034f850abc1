"""An object's keys come in any order, and each output still fits the schema."""

import json
import random
from itertools import permutations

import pytest
from jsonschema import Draft202012Validator

from support.grammars import SchemaGrammar
from tercet_core.models.grammar import GrammarError, GrammarMatcher
from tercet_gateway.text.formats import OutputFormat
from tercet_gateway.text.grammar.reply import write_grammar
from tercet_gateway.text.grammar.schemas import compile_schema
from tercet_gateway.text.model import ModelText
from tercet_gateway.text.tools import JsonSchema
from tercet_gateway.types.errors import RequestError

NUMBER, TEXT = {"type": "integer"}, {"type": "string"}
KEYS = ["a", "b", "ab", "type", 'q"\\', "é\n"]
SCALARS = [
    (NUMBER | {"minimum": 2, "maximum": 40}, [2, 17]),
    (TEXT | {"maxLength": 3}, ["", 'é"']),
    ({"enum": ["a", 12, None]}, ["a", 12, None]),
    ({"type": ["boolean", "null"]}, [True, None]),
    ({"type": "number", "exclusiveMinimum": 0}, [1, 2.5]),
    ({}, [{"a": [1]}, "x"]),
    ({"oneOf": [NUMBER, {"const": "a"}, {"const": "b"}]}, [1, "b"]),
    ({"const": {"a": 1, "b": [2]}}, [{"a": 1, "b": [2]}]),
]


def schema_and_value(rng, definitions, depth):
    """A random schema, and a value that fits it."""
    kind = (
        rng.choice(["object"] * 3 + ["array", "tuple", "anyOf", "$ref", "allOf", "scalar"]) if depth else ""
    )
    if kind in ("", "scalar"):
        schema, values = rng.choice(SCALARS)
        return schema, rng.choice(values)
    keys = rng.sample(KEYS, rng.randint(1, 4))
    parts = {key: schema_and_value(rng, definitions, rng.randrange(depth)) for key in keys}
    schemas, values = zip(*parts.values(), strict=True)
    if kind == "array":
        bounds = {"minItems": rng.randint(0, 2), "maxItems": rng.randint(2, 3)}
        return {"type": "array", "items": schemas[0], **bounds}, [values[0]] * 2
    if kind == "tuple":
        rest = rng.choice([{"items": False}, {"items": NUMBER}, {"maxItems": len(keys)}])
        return {"type": "array", "prefixItems": [*schemas], "minItems": rng.randint(0, 1), **rest}, [*values]
    if kind == "anyOf":
        return {"anyOf": [*schemas]}, rng.choice(values)
    if kind == "$ref":
        definitions[name := f"d{len(definitions)}"] = schemas[0]
        return {"$ref": f"#/$defs/{name}"}, values[0]
    value = {key: parts[key][1] for key in keys if rng.random() < 0.8}
    schema = {"type": "object", "required": [key for key in value if rng.random() < 0.5]}
    if kind == "allOf":
        return schema | {"allOf": [{"properties": {key: parts[key][0]}} for key in keys]}, value
    schema["properties"] = dict(zip(keys, schemas, strict=True))
    extra, more = rng.choice(
        [
            ({}, {}),
            ({"additionalProperties": False}, {}),
            ({"additionalProperties": NUMBER}, {"c": 1}),
            ({"patternProperties": {"^x|c$": {"type": "null"}}}, {"xa": None, "ac": None}),
            ({"minProperties": len(value), "maxProperties": len(value) + rng.randint(0, 1)}, {}),
        ]
    )
    return schema | extra, value | more


def shuffled(rng, value):
    if isinstance(value, dict):
        return {key: shuffled(rng, value[key]) for key in rng.sample(list(value), len(value))}
    return [shuffled(rng, item) for item in value] if isinstance(value, list) else value


def damaged(rng, value):
    if isinstance(value, dict | list) and value and rng.random() < 0.8:
        copy = value.copy()
        at = rng.choice(list(copy) if isinstance(copy, dict) else range(len(copy)))
        copy[at] = damaged(rng, copy[at])
        if rng.random() < 0.4:
            del copy[at]
        return copy
    return rng.choice([None, 0, 99, "long text", [], {}, {"c": "x"}, True])


@pytest.mark.parametrize("seed", range(3))
def test_each_order_of_a_valid_value_is_allowed_and_nothing_invalid_is(seed):
    rng = random.Random(seed)
    for _ in range(40):
        schema, value = schema_and_value(rng, definitions := {}, 3)
        schema = schema | {"$defs": definitions}
        fits = Draft202012Validator(schema).is_valid
        free, strict = SchemaGrammar(schema), SchemaGrammar(schema, strict=True)
        assert fits(value) and free.warning is None, schema
        for _ in range(6):
            other = shuffled(rng, value)
            assert free.allows(other), (schema, other)
            wrong = damaged(rng, other)
            assert fits(wrong) or not (free.allows(wrong) or strict.allows(wrong)), (schema, wrong)
        for grammar in (free, free, strict):
            if text := grammar.sample(rng):
                assert fits(json.loads(text)), (schema, text)


def object_of(keys, required=(), **keywords):
    return {"type": "object", "properties": dict.fromkeys(keys, NUMBER), "required": [*required], **keywords}


def text_of(keys):
    return "{" + ", ".join(f'"{key}": 1' for key in keys) + "}"


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("required", ["", "b", "bd", "abcd"])
@pytest.mark.parametrize("additional", [False, True])
def test_required_keys_come_and_none_twice_and_strict_keeps_only_those_in_order(strict, required, additional):
    grammar = SchemaGrammar(object_of("abcd", required, additionalProperties=additional), strict=strict)
    for count in range(5):
        for keys in permutations("abcd", count):
            written = "".join(key for key in keys if key in required)
            right = (written if strict else "".join(sorted(written))) == required
            assert grammar.allows_text(text_of(keys)) == right, keys
            assert not any(grammar.allows_text(text_of([*keys, key])) for key in keys)


def test_a_named_key_cannot_pass_for_an_additional_one():
    grammar = SchemaGrammar(object_of("a", additionalProperties=TEXT))
    assert grammar.allows({"b": "x", "a": 1, "c\n": "y"})
    assert not grammar.allows({"a": "x"}) and not grammar.allows_text(r'{"\u0061": "x"}')


@pytest.mark.parametrize(("size", "required"), [(64, 0), (64, 30), (64, 64), (200, 3), (200, 150), (3000, 0)])
def test_an_object_with_many_keys_loses_none(size, required):
    keys, rng = [f"key{number}" for number in range(size)], random.Random(size)
    grammar = SchemaGrammar(object_of(keys, keys[:required]))
    written = rng.sample(keys, min(size, 200))
    if size > 64:  # There the required keys keep their order, and others come anywhere among them.
        in_order = iter(keys)
        written = [next(in_order) if key in keys[:required] else key for key in written]
    assert grammar.allows_text(text_of(written)) and len(grammar.text) < 100 * size + 500
    assert not required or not grammar.allows_text(text_of(key for key in written if key != keys[0]))
    assert not grammar.allows_text(text_of([*keys[:required], keys[0], keys[0]]))
    assert ("may come twice" in (grammar.warning or "")) == (size - required > 64)


@pytest.mark.parametrize("required", ["", "a", "ab"])
@pytest.mark.parametrize(
    "keywords", [{"additionalProperties": NUMBER}, {"patternProperties": {"^x": NUMBER}}]
)
def test_any_number_of_additional_keys_can_come_among_the_named_ones(required, keywords):
    grammar = SchemaGrammar(object_of("ab", required, **keywords))
    many = [f"x{number}" for number in range(1100)]
    assert grammar.allows_text(text_of([*many, "b", "x", "a"]))
    assert grammar.allows_text(text_of(["a", "b", *many])) and not grammar.allows_text(
        text_of(["a", "x", "a"])
    )
    assert grammar.allows_text(text_of(["x"])) == (not required)


def test_a_wide_union_of_objects_with_only_required_keys_takes_additional_ones():
    options = [object_of("abcdefghijkl", "abcdefghijkl", additionalProperties=NUMBER) for _ in range(130)]
    for number, option in enumerate(options):
        option["properties"]["a"] = {"const": number}
    grammar = SchemaGrammar({"anyOf": options})
    assert grammar.allows_text(text_of("abcdefghijklxy")) and not grammar.allows_text(text_of("abx"))


def test_the_options_of_a_union_that_overlap_can_be_written_together():
    either = SchemaGrammar({"anyOf": [object_of("a", "a"), object_of("b", "b")]})
    assert either.allows({"b": 1, "a": 2}) and not either.allows({"c": 1, "a": 2})
    cat, dog = (object_of(key) | {"required": ["kind"]} for key in "ab")
    cat["properties"]["kind"], dog["properties"]["kind"] = {"const": "cat"}, {"const": "dog"}
    pets = SchemaGrammar({"anyOf": [cat, dog]})
    assert pets.allows({"b": 1, "kind": "dog"}) and not pets.allows({"b": 1, "kind": "cat"})


def test_a_schema_that_refers_to_itself_takes_any_order_at_each_depth():
    node = object_of("ab", "a")
    node["properties"]["next"] = {"$ref": "#", "nullable": True, "required": ["b"]}
    grammar = SchemaGrammar(node)
    assert grammar.allows({"next": {"b": 1, "next": {"next": None, "b": 1, "a": 2}, "a": 2}, "a": 1})
    assert not grammar.allows({"next": {"a": 2}, "a": 1})


def test_unions_that_multiply_and_long_chains_of_references_are_bounded():
    unions = {"allOf": [{"anyOf": [{"required": [f"a{n}"]}, {"required": [f"b{n}"]}]} for n in range(40)]}
    assert "too many ways" in SchemaGrammar(unions, arguments=True).warning
    links = {f"d{n}": {"properties": {"next": {"$ref": f"#/$defs/d{n + 1}"}}} for n in range(3000)}
    chain = {"$ref": "#/$defs/d0", "$defs": links | {"d3000": NUMBER}}
    grammar = SchemaGrammar(chain)
    assert grammar.allows({"next": {"next": {}}}) and not grammar.allows({"next": 1}) and grammar.warning
    with pytest.raises(RequestError, match="within over 150 others"):
        SchemaGrammar(chain, strict=True)


@pytest.mark.parametrize(("keyword", "strict"), [("anyOf", False), ("oneOf", True)])
def test_a_union_of_hundreds_of_objects_begins_with_the_tag_and_loses_no_key(keyword, strict):
    options = [object_of("abcdefghijkl", ["tag"]) for _ in range(200)]
    for number, option in enumerate(options):
        option["properties"]["tag"] = {"const": str(number)}
    grammar = SchemaGrammar({keyword: options}, strict=strict)
    assert grammar.allows({"tag": "150", "l": 1, "a": 1}) and grammar.allows({"tag": "0"})
    assert not grammar.allows_text('{"tag": "1", "a": 1, "a": 1}') and not grammar.allows({"tag": "200"})


def test_each_of_hundreds_of_tools_takes_its_own_arguments_in_any_order(text_folders):
    text = ModelText(text_folders["byte-level"], "test")
    schemas = {f"tool{n}": object_of(["a", "b", f"own{n}"], "a") for n in range(300)}
    tools = {name: compile_schema(JsonSchema(it, name), arguments=True).text for name, it in schemas.items()}
    output_format = OutputFormat("never", text.format, calls="only")
    source = write_grammar(
        output_format, text.tokenizer, text.stop_tokens, tools=tools, max_calls=2, answer=None
    )

    def allows(*calls):
        written = json.dumps([{"name": name, "arguments": dict.fromkeys(keys, 1)} for name, *keys in calls])
        tokens = text.tokenizer.encode_chat(f"<tool_call>{written}</tool_call>")
        try:
            return GrammarMatcher(text.grammar_tokenizer(), source, text.stop_tokens, tokens).allows(
                min(text.stop_tokens)
            )
        except GrammarError:
            return False

    assert allows(("tool299", "own299", "b", "a"), ("tool7", "b", "a", "own7"))
    assert not allows(("tool7", "own299", "a")) and not allows(("tool7", "own7", "b"))
