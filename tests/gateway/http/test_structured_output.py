"""Loose schemas and the order of keys on each API, with the real model.

Its tokenizer here has one token more than `vocab_size`, as some published checkpoints have.
"""

import json
import re

import pytest

from gateway.harness import http
from support.processes import SMOL, running_pool
from tercet_core.models.files import fetch_model

CHAT, RESPONSES, MESSAGES = PATHS = "/v1/chat/completions", "/v1/responses", "/v1/messages"
NUMBER, TEXT = {"type": "integer"}, {"type": "string"}
EXTRA_TOKEN = "<|filler|>"
each_api = pytest.mark.parametrize("path", PATHS)


@pytest.fixture(scope="module")
def gateway(tmp_path_factory):
    folder = tmp_path_factory.mktemp("padded")
    for file in fetch_model(SMOL, weights=True).iterdir():
        if file.name != "tokenizer.json":
            (folder / file.name).symlink_to(file)
            continue
        tokenizer = json.loads(file.read_text())
        tokenizer["added_tokens"].append(tokenizer["added_tokens"][0] | {"id": 49152, "content": EXTRA_TOKEN})
        (folder / file.name).write_text(json.dumps(tokenizer))
    model = SMOL.model_copy(update={"source": str(folder), "revision": None})
    with running_pool([model], prefill=0) as pool:
        yield pool.gateway


def post(gateway, path, turns, *, schema=None, strict=False, tools=(), limit=24, **fields):
    messages = [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(turns)]
    names = ("input", "max_output_tokens") if path == RESPONSES else ("messages", "max_tokens")
    body = {"model": "smol", names[0]: messages, names[1]: limit, "temperature": 0, **fields}
    if schema:
        named = {"name": "reply", "schema": schema, "strict": strict}
        body |= {
            CHAT: {"response_format": {"type": "json_schema", "json_schema": named}},
            RESPONSES: {"text": {"format": {"type": "json_schema", **named}}},
            MESSAGES: {"output_config": {"format": {"type": "json_schema", "schema": schema}}},
        }[path]
    for number, parameters in enumerate(tools):
        tool = {"name": f"tool{number}", "strict": strict}
        body.setdefault("tools", []).append(
            {
                CHAT: {"type": "function", "function": tool | {"parameters": parameters}},
                RESPONSES: {"type": "function", **tool, "parameters": parameters},
                MESSAGES: tool | {"input_schema": parameters},
            }[path]
        )
    return http.post(gateway.url + path, json=body, timeout=120)


def answer_of(path, reply):
    assert reply.status_code == 200, reply.text
    body = reply.json()
    if path == CHAT:
        return json.loads(body["choices"][0]["message"]["content"])
    return json.loads((body["output"][0] if path == RESPONSES else body)["content"][0]["text"])


def warning_of(reply):
    assert reply.status_code == 200, reply.text
    return reply.headers.get("X-Tercet-Warning", "") + " ".join(reply.json().get("warnings", ()))


@each_api
@pytest.mark.parametrize(
    "guest",
    [
        TEXT | {"nullable": True},
        {"type": ["string", "null"], "enum": ["Omar", "Ida"]},
        TEXT | {"enum": ["Omar", "Ida", None]},
    ],
)
def test_a_nullable_field_can_be_null(gateway, path, guest):
    turns = ["Room 5 is booked by Omar.", '{"room": 5, "guest": "Omar"}']
    for room in (11, 26, 7):
        turns += [f"Room {room} is empty.", f'{{"room": {room}, "guest": null}}']
    properties = {"room": NUMBER, "guest": guest}
    schema = {"type": "object", "properties": properties, "required": [*properties]}
    reply = post(gateway, path, [*turns, "Room 38 is empty."], schema=schema, strict=True)
    assert answer_of(path, reply) == {"room": 38, "guest": None}


@each_api
@pytest.mark.parametrize("strict", [False, True])
def test_no_optional_field_is_lost_to_the_schemas_order(gateway, path, strict):
    turns = ["Pages 2 to 6", '{"first": 2, "last": 6}', "Pages 12 to 19", '{"first": 12, "last": 19}']
    schema = {"type": "object", "properties": {"last": NUMBER, "first": NUMBER}}
    reply = post(gateway, path, [*turns, "Pages 31 to 50"], schema=schema, strict=strict)
    assert list(answer_of(path, reply).items()) == [("first", 31), ("last", 50)]


@each_api
def test_one_odd_tool_fails_no_request_unless_it_is_strict(gateway, path):
    plain = {"type": "object", "properties": {}}
    understood = [
        {
            "type": "dict",
            "properties": {"litres": {"type": "float", "minimum": "0"}, "cups": {"type": "int"}},
        },
        {"type": "object", "properties": {"shelf": NUMBER | {"enum": None}}, "required": None},
        json.dumps(plain),
        [],
    ]
    assert warning_of(post(gateway, path, ["Hi"], tools=understood, limit=1)) == ""
    dangling = {"type": "object", "properties": {"name": TEXT, "colour": {"$ref": "#/definitions/Colour"}}}
    for odd, words in [
        (dangling, "#/definitions/Colour"),
        (TEXT, "no object fits"),
        (7, "must be an object"),
    ]:
        warning = warning_of(post(gateway, path, ["Hi"], tools=[plain, odd], limit=1))
        assert "tools[1]" in warning and words in warning
        refusal = post(gateway, path, ["Hi"], tools=[plain, odd], limit=1, strict=True)
        assert refusal.status_code == 400 and words in refusal.json()["error"]["message"]


@each_api
@pytest.mark.parametrize(
    "fault", [{"description": ["A.", "B."]}, {"strict": "no"}, {"name": None}, {"name": 7}]
)
def test_a_definition_that_cannot_be_read_fails_a_request_only_if_no_tool_remains(gateway, path, fault):
    def send(*functions):
        forms = {CHAT: lambda it: {"function": it}, RESPONSES: lambda it: {"type": "function", **it}}
        words = {"input": "Hi"} if path == RESPONSES else {"messages": [{"role": "user", "content": "Hi"}]}
        limit = {"max_output_tokens" if path == RESPONSES else "max_tokens": 1}
        tools = list(map(forms.get(path, dict), functions))
        return http.post(
            gateway.url + path, json={"model": "smol", "tools": tools} | words | limit, timeout=120
        )

    odd, (field,) = {"name": "odd"} | fault, fault
    assert re.search(rf"tools\[1\].*{field}.*left out", warning_of(send({"name": "plain"}, odd)))
    refusal = send(odd)
    assert refusal.status_code == 400 and refusal.json()["error"]["param"].endswith(field)


@each_api
def test_a_tool_is_called_by_any_name_that_needs_no_escape(gateway, path):
    name = "@météo du jour 🌧"
    tool = {CHAT: {"function": {"name": name}}, RESPONSES: {"type": "function", "name": name}}
    body = {"model": "smol", "tools": [tool.get(path, {"name": name})], "temperature": 0}
    body |= {"input": "Hi"} if path == RESPONSES else {"messages": [{"role": "user", "content": "Hi"}]}
    body |= (
        {"tool_choice": {"type": "tool", "name": name}, "max_tokens": 60}
        if path == MESSAGES
        else {"tool_choice": tool[path]}
    )
    reply = http.post(gateway.url + path, json=body, timeout=120).json()
    if path == CHAT:
        assert reply["choices"][0]["message"]["tool_calls"][0]["function"]["name"] == name
    else:
        assert reply["output" if path == RESPONSES else "content"][0]["name"] == name


@each_api
def test_a_token_past_the_vocabulary_is_ordinary_text_in_a_prompt_and_a_schema(gateway, path):
    reply = post(gateway, path, [f"Repeat {EXTRA_TOKEN}"], schema={"const": EXTRA_TOKEN})
    assert answer_of(path, reply) == EXTRA_TOKEN


def test_a_raw_prompt_may_spell_a_token_past_the_vocabulary(gateway):
    body = {"model": "smol", "prompt": EXTRA_TOKEN, "max_tokens": 1}
    reply = http.post(f"{gateway.url}/v1/completions", json=body, timeout=120)
    assert reply.status_code == 200 and reply.json()["usage"]["prompt_tokens"] > 1
