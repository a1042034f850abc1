"""Arguments that are not JSON fit their schemas all the same, whatever a model writes within the grammar."""

import json
import random
from contextlib import suppress

import jsonschema
import pytest
from llguidance import LLMatcher

from support.template_kinds import unescaped
from support.tool_models import write_family
from tercet_gateway.text.grammar.schemas import compile_schema
from tercet_gateway.text.model import ModelText
from tercet_gateway.text.output.arguments import TaggedReader
from tercet_gateway.text.output.scanner import Scanner
from tercet_gateway.text.tools import JsonSchema
from tercet_gateway.types.errors import RequestError

TEXT, WHOLE = {"type": "string"}, {"type": "integer"}
TREE = {"type": "object", "properties": {"t": {"$ref": "#/$defs/t"}, "n": WHOLE}}
SCHEMAS = [
    {"a": {}},
    {"a": {"anyOf": [TEXT, {"type": "null"}]}, "b": {"type": ["integer", "string"]}},
    {"a": {**TEXT, "format": "date"}, "b": {**TEXT, "format": "uuid"}},
    {"a": {**TEXT, "minLength": 20, "maxLength": 100_000}},
    {"a": {"enum": ["1", 2, None, "it's", "x\ny"]}, "b": {"const": "true"}},
    {"t": {"$ref": "#/$defs/t"}},
    {"m": {"type": "object", "additionalProperties": WHOLE, "maxProperties": 2}},
    {"dc:title": TEXT, "a b": WHOLE, "a=b": WHOLE, "a>b": WHOLE},
    {"p": {"type": "array", "prefixItems": [TEXT, WHOLE], "items": False, "minItems": 1}},
    # Decoding an escape could break each of the rest, and some cannot be met without one.
    {"a": {**TEXT, "minLength": 3, "maxLength": 4}},
    {"a": {"const": "C:\\new\\"}},
    {"a": {"enum": ["\\", "\\d", "\\\\n", "a', b"], "maxLength": 2}},
    {"a": {**TEXT, "pattern": r"^C:\\[dn]$"}},
    {"a": {**TEXT, "pattern": r"^\\\\n\\$"}},
]


KINDS = {it: (it, None) for it in ("parameters", "typed-tags", "nested-tags", "cdata", "python", "bare-keys")}
KINDS["unescaped"] = ("python", unescaped("'"))


@pytest.fixture(scope="module", params=KINDS)
def text(request, tmp_path_factory):
    family, template = KINDS[request.param]
    return ModelText(write_family(tmp_path_factory.mktemp("kind"), family), "test", template)


def compiled(text, schema, strict=False):
    return compile_schema(JsonSchema(schema, "it", strict), arguments=True, syntax=text.argument_syntax)


def sample(text, matcher, rng):
    """Random tokens with a leaning towards whatever ends a value, or None if they go on for too long."""
    tags = text.format.tool_calls.tags
    ends = [it for form in tags.forms for it in (form.after_value, form.inline_end)]
    ends += [form.end + it for form in tags.forms if form.is_quoted for it in tags.followers]
    lures, output, planned = [text.tokenizer.encode_chat(it) for it in (*ends, *"\"'}]1\\") if it], [], []
    lures += [
        [token for letter in end for token in text.tokenizer.encode_chat(letter)] for end in ends if end
    ]
    while len(output) < 200:
        allowed = [token for token, bias in enumerate(matcher.compute_logit_bias()) if bias]
        assert not matcher.is_error(), matcher.get_error()
        if matcher.is_accepting():
            return text.tokenizer.decode(output)
        planned = planned or list(rng.choice(lures) if rng.random() < 0.5 else ())
        if not planned or planned[0] not in allowed:
            planned = [rng.choice(allowed)]
        output.append(planned.pop(0))
        matcher.consume_token(output[-1])
    return None


def test_whatever_the_grammar_allows_becomes_json_that_fits_the_schema(text):
    calls, rng = text.format.tool_calls, random.Random(0)
    closing = calls.closings[0]
    for properties in SCHEMAS:
        schema = {"properties": properties, "required": [*properties], "$defs": {"t": TREE}}
        rules, warning, types = compiled(text, schema)
        start, _, rest = rules.partition("\n")
        grammar = f"start: {start} {json.dumps(closing[:1])}\n{rest}"
        matchers = (LLMatcher(text.grammar_tokenizer().tokenizer, grammar, log_level=0) for _ in range(8))
        samples = [it for matcher in matchers if (it := sample(text, matcher, rng))]
        assert samples and not warning, properties
        for written in samples:
            parts = []
            reader = TaggedReader(
                Scanner(written + closing[1:], last=True), calls.tags, calls.notation, parts.append
            )
            with suppress(StopIteration):
                next(reader.read(types, [closing]))
            jsonschema.validate(json.loads("".join(parts)), schema)


def test_a_keyword_that_raw_strings_cannot_enforce_is_named(text):
    schema = {"properties": {"a": {**TEXT, "format": "ipv6"}, "b": {**TEXT, "pattern": "(?=x)"}}}
    warning = compiled(text, schema).warning
    assert "ipv6" in warning and "pattern cannot be enforced" in warning
    with pytest.raises(RequestError, match="cannot be enforced"):
        compiled(text, schema, strict=True)
