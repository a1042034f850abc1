"""Tools and schemas in chat completions, on the real model and through the official client."""

import json

import jsonschema
import openai
import pydantic
import pytest
from tokenizers import Tokenizer

from gateway.harness import client_of, http
from support.processes import SMOL, running_pool
from tercet_core.models.files import fetch_model

CITY = {"type": "string", "maxLength": 20}
WEATHER = {
    "type": "object",
    "properties": {"city": CITY, "unit": {"enum": ["celsius", "fahrenheit"]}},
    "required": ["city", "unit"],
}
SCHEMAS = {"weather": WEATHER, "now": {"type": "object", "properties": {}, "additionalProperties": False}}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "description": "Today's.", "parameters": WEATHER}},
    {"type": "function", "function": {"name": "now"}},
]
ASK = [{"role": "user", "content": "What is the weather in Paris, and in Rome?"}]


@pytest.fixture(scope="module")
def pool():
    with running_pool() as running:
        yield running


@pytest.fixture
def chat(pool):
    return client_of(pool.gateway).chat.completions


def ask(**fields):
    return {"model": "smol", "messages": ASK, "tools": TOOLS, "temperature": 0, "max_tokens": 120, **fields}


def named(name):
    return {"type": "function", "function": {"name": name}}


def calls_of(choice):
    return [(call.function.name, call.function.arguments) for call in choice.message.tool_calls or ()]


def streamed(chat, **fields):
    with chat.stream(**fields) as stream:
        chunks = [event.chunk for event in stream if event.type == "chunk"]
        return chunks, stream.current_completion_snapshot


def test_every_required_call_fits_its_schema(chat):
    reply = chat.create(
        **ask(tool_choice="required", parallel_tool_calls=False, temperature=1.5, n=8, seed=1)
    )
    assert reply.timings["transferred_tokens"] > 0
    for choice in reply.choices:
        ((name, arguments),) = calls_of(choice)
        assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
        jsonschema.validate(json.loads(arguments), SCHEMAS[name])
    assert len({choice.message.tool_calls[0].id for choice in reply.choices}) == 8


@pytest.mark.parametrize("name", ["weather", "now"])
@pytest.mark.parametrize("allowed", [False, True])
def test_the_named_tool_is_called_and_a_stream_adds_up_to_the_same(chat, name, allowed):
    among = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [named(name)]}}
    fields = ask(tool_choice=among if allowed else named(name), parallel_tool_calls=not allowed)
    (whole,) = chat.create(**fields).choices
    (joined,) = streamed(chat, **fields)[1].choices
    assert calls_of(joined) == calls_of(whole) and [it for it, _ in calls_of(whole)] == [name]
    assert joined.finish_reason == "tool_calls" and not joined.message.content
    assert name == "weather" or calls_of(whole) == [("now", "{}")]


def test_parallel_calls_each_have_an_index_and_an_id(chat):
    # With no way to close it, the list goes on until the limit.
    fields = ask(tool_choice="required", max_tokens=70, logit_bias=biased("]", -100))
    (whole,) = chat.create(**fields).choices
    chunks, snapshot = streamed(chat, **fields)
    parts = [part for chunk in chunks for part in chunk.choices[0].delta.tool_calls or ()]
    openers = [part for part in parts if part.id]
    assert len(openers) > 1 and [part.index for part in openers] == list(range(len(openers)))
    assert len({part.id for part in openers}) == len(openers)
    assert calls_of(snapshot.choices[0]) == calls_of(whole) and whole.finish_reason == "length"


def biased(sign, bias):
    tokens = Tokenizer.from_file(str(fetch_model(SMOL, weights=False) / "tokenizer.json")).get_vocab()
    return {str(number): bias for text, number in tokens.items() if sign in text}


def test_the_next_turn_finds_the_call_in_the_cache_and_the_result_in_its_prompt(chat):
    first = chat.create(**ask(tool_choice=named("weather")))
    message = first.choices[0].message
    result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "Sunny and 23 degrees."}
    second = chat.create(**ask(messages=[*ASK, message, result], tool_choice="none", max_tokens=30))
    assert second.usage.prompt_tokens > first.usage.total_tokens
    assert second.usage.prompt_tokens_details.cached_tokens >= (first.usage.total_tokens - 1) // 32 * 32
    assert not calls_of(second.choices[0]) and "<tool_call>" not in second.choices[0].message.content


def test_a_reply_fits_its_format(chat):
    class Place(pydantic.BaseModel):
        city: str = pydantic.Field(max_length=20)
        stars: int = pydantic.Field(ge=1, le=5)

    reply = chat.parse(model="smol", messages=ASK, response_format=Place, n=4, seed=0)
    assert all(isinstance(choice.message.parsed, Place) for choice in reply.choices)
    brief = biased("}", 10)  # Left to itself, so small a model goes on adding fields.
    reply = chat.create(**ask(tools=[], response_format={"type": "json_object"}, logit_bias=brief))
    assert isinstance(json.loads(reply.choices[0].message.content), dict)


@pytest.mark.parametrize(
    "part",
    [{"type": "array", "uniqueItems": True}, {"type": "string", "pattern": "^(?!x)"}, {"format": "odd"}],
)
def test_a_keyword_that_cannot_be_enforced_is_a_warning_unless_the_tool_is_strict(chat, part):
    function = {"name": "f", "parameters": {"type": "object", "properties": {"a": part}}}
    reply = chat.with_raw_response.create(**ask(tools=[{"function": function}], max_tokens=1))
    assert "tools[0].function.parameters is enforced only in part" in reply.headers["X-Tercet-Warning"]
    with pytest.raises(openai.BadRequestError, match="cannot be enforced"):
        chat.create(**ask(tools=[{"function": function | {"strict": True}}]))


def tool(**function):
    return {"tools": [{"type": "function", "function": {"name": "f", **function}}]}


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        (tool(name='a"b'), "tools"),
        (tool(name=""), "tools"),
        ({"tools": [named(f"f{number}") for number in range(513)]}, "tools"),
        ({"tools": [{"type": "custom", "custom": {"name": "f"}}]}, "tools[0].type"),
        (tool(parameters={"type": "string"}, strict=True), "tools[0].function.parameters"),
        (tool(parameters={"properties": {"a": "strin"}}, strict=True), "tools[0].function.parameters"),
        (tool(parameters={"properties": 3, "required": 4}, strict=True), "tools[0].function.parameters"),
        (tool(parameters={"$ref": "#/$defs/missing"}, strict=True), "tools[0].function.parameters"),
        ({"tool_choice": named("other")}, "tool_choice"),
        ({"tool_choice": "any"}, "tool_choice"),
        ({"tool_choice": {"type": "function"}}, "tool_choice.function"),
        ({"tool_choice": "required", "tools": []}, "tool_choice"),
        ({"ignore_eos": True}, "ignore_eos"),
        ({"response_format": {"type": "yaml"}}, "response_format.type"),
        ({"response_format": {"type": "json_schema"}}, "response_format.json_schema"),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"schema": {"not": {}}}}},
            "response_format.json_schema.schema",
        ),
    ],
)
def test_a_mistake_is_named(pool, fields, param):
    reply = http.post(f"{pool.gateway.url}/v1/chat/completions", json=ask(**fields))
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, param), reply.text
