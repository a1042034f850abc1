"""Anthropic's Messages API, on the real model and through the official client."""

import asyncio
import json
import re
from typing import Literal

import anthropic
import jsonschema
import pydantic
import pytest
from anthropic.types import ErrorResponse, ModelInfo

from gateway.harness import QUESTION, client_of, gateway_inside, http, wait_idle
from gateway.scripted_worker import ScriptedWorker
from support.anthropic_wire import anthropic_client, named_events, valid_events, valid_message
from support.processes import SMOL, running_pool
from tercet_core.settings.process import StaticWorkers
from tercet_gateway.http.common import sse
from tercet_gateway.http.messages.reply import MessageReply
from tercet_gateway.serving.model_registry import ModelRegistry
from tercet_gateway.types.errors import shutting_down

CONTEXT = 448
KEY = "key-of-the-team"
WEATHER = {
    "type": "object",
    "properties": {"city": {"type": "string", "maxLength": 12}},
    "required": ["city"],
}
TOOLS = [
    {"name": "weather", "description": "Today's.", "input_schema": WEATHER},
    {"name": "now", "input_schema": {"type": "object", "properties": {}}},
]
USE = {"type": "tool_use", "id": "1", "name": "now", "input": {}}
BEGUN = [*QUESTION, {"role": "assistant", "content": "It is"}]
CITED = {"type": "document", "source": {"type": "text", "data": "A fact."}, "citations": {"enabled": True}}


@pytest.fixture(scope="module")
def pool(tmp_path_factory):
    keys = tmp_path_factory.mktemp("keys")
    (keys / "team").write_text(KEY)
    with running_pool([SMOL.model_copy(update={"max_context": CONTEXT})], keys_dir=keys) as running:
        yield running


@pytest.fixture(scope="module")
def client(pool):
    return anthropic_client(pool.gateway.url, api_key=KEY)


def ask(**fields):
    greedy = {"temperature": 0, **fields.pop("extra_body", {})}
    return {"model": "smol", "messages": QUESTION, "max_tokens": 40, "extra_body": greedy, **fields}


def said(text):
    return [{"role": "user", "content": text}]


def create(client, **fields):
    return valid_message(client.messages.with_raw_response.create(**ask(**fields)).http_response.text)


def both_ways(client, **fields):
    """The message, once a stream is shown to add up to the same."""
    whole = create(client, **fields)
    with client.messages.stream(**ask(**fields)) as stream:
        events = valid_events(stream.response.read().decode())
        joined = stream.get_final_message()
    assert summary(joined) == summary(whole) and events[-2].timings.keys() == whole.timings.keys()
    return whole


def summary(message):
    blocks = [it.text if it.type == "text" else (it.name, it.input) for it in message.content]
    return (
        blocks,
        message.stop_reason,
        message.stop_sequence,
        prompt_tokens(message),
        message.usage.output_tokens,
    )


def prompt_tokens(message):
    usage = message.usage
    return usage.input_tokens + usage.cache_read_input_tokens + usage.cache_creation_input_tokens


def refusal(kind, call, **fields):
    with pytest.raises(kind) as caught:
        call(**fields)
    return ErrorResponse.model_validate(caught.value.body, strict=True).error


def test_the_answer_is_that_of_chat_completions_and_cache_reads_are_counted_apart(pool, client):
    system = [{"type": "text", "text": "Be brief."}, {"type": "text", "text": "Be right."}]
    system[1]["cache_control"] = {"type": "ephemeral"}
    first = create(client, system=system, metadata={"user_id": "me"}, service_tier="standard_only")
    assert first.usage.cache_read_input_tokens == 0 and first.timings["ttft_ms"] > 0
    again = both_ways(client, system=system)
    assert again.usage.cache_read_input_tokens == 32 and again.stop_reason == "end_turn"
    messages = [{"role": "system", "content": "Be brief.\nBe right."}, *QUESTION]
    chat = client_of(pool.gateway, KEY).chat.completions.create(
        model="smol", messages=messages, temperature=0
    )
    assert "Paris" in again.content[0].text == chat.choices[0].message.content
    assert prompt_tokens(first) == prompt_tokens(again) == chat.usage.prompt_tokens


def test_a_stop_sequence_is_named(client):
    message = both_ways(client, stop_sequences=["never", " France"])
    assert (message.stop_reason, message.stop_sequence) == ("stop_sequence", " France")
    assert message.content[0].text == "The capital of"


def test_max_tokens_ends_an_answer_and_shrinks_to_the_context(client):
    assert both_ways(client, max_tokens=2).stop_reason == "max_tokens"
    spare = CONTEXT - client.messages.count_tokens(model="smol", messages=said("Go")).input_tokens
    endless = {"logit_bias": {"2": -100}}
    message = create(client, messages=said("Go" + " on" * (spare - 3)), max_tokens=9000, extra_body=endless)
    assert (message.stop_reason, message.usage.output_tokens) == ("model_context_window_exceeded", 3)


def test_a_limit_of_no_tokens_warms_the_cache(client):
    fields = {"system": "You answer from a cache that was warmed for you.", "tools": TOOLS}
    warming = both_ways(client, **fields, max_tokens=0)
    assert (warming.content, warming.stop_reason, warming.usage.output_tokens) == ([], "max_tokens", 0)
    assert create(client, **fields, max_tokens=1).usage.cache_read_input_tokens > prompt_tokens(warming) - 33


def test_other_spellings_of_a_history_give_the_same_prompt(client):
    def count(*blocks):
        messages = [*QUESTION, {"role": "assistant", "content": [USE]}, *said(list(blocks))]
        return client.messages.count_tokens(model="smol", messages=messages).input_tokens

    result = {"type": "tool_result", "tool_use_id": "1", "content": "No clock."}
    assert count(result | {"status": "failed"}) == count(result | {"is_error": True}) > count(result)
    assert count(result | {"status": "completed"}) == count(result)
    sources = [
        {"type": "text", "media_type": "text/plain", "data": "One.\nTwo."},
        {"type": "content", "content": "One.\nTwo."},
        {"type": "content", "content": [{"type": "text", "text": "One."}, {"type": "text", "text": "Two."}]},
    ]
    assert len({count({"type": "document", "title": "Counting", "source": it}) for it in sources}) == 1


@pytest.mark.parametrize(
    "choice",
    [
        {"type": "tool", "name": "weather"},
        {"type": "tool", "name": "now"},
        {"type": "any", "disable_parallel_tool_use": True},
    ],
)
def test_a_required_call_fits_its_schema(client, choice):
    message = both_ways(client, tools=TOOLS, tool_choice=choice)
    (call,) = message.content
    assert message.stop_reason == "tool_use" and call.name == choice.get("name", call.name)
    jsonschema.validate(call.input, WEATHER if call.name == "weather" else {"const": {}})


@pytest.mark.parametrize("choice", ["none", "auto"])
def test_a_result_goes_back_and_finds_the_first_turn_cached(client, choice):
    first = create(client, tools=TOOLS, tool_choice={"type": "tool", "name": "weather"})
    result = {"type": "tool_result", "tool_use_id": first.content[0].id, "content": "Sunny."}
    messages = [*QUESTION, {"role": "assistant", "content": first.content}, *said([result])]
    fields = {"messages": messages, "tools": TOOLS, "tool_choice": {"type": choice}}
    second = create(client, **fields, max_tokens=4)
    assert second.usage.cache_read_input_tokens >= prompt_tokens(first) // 32 * 32
    assert choice == "auto" or [block.type for block in second.content] == ["text"]
    assert client.messages.count_tokens(model="smol", **fields).input_tokens == prompt_tokens(second)


def test_a_call_that_is_cut_short_is_not_returned(client):
    fields = {"tools": TOOLS, "tool_choice": {"type": "tool", "name": "weather"}, "max_tokens": 18}
    events = client.messages.create(**ask(**fields), stream=True)
    assert [it.content_block.name for it in events if it.type == "content_block_start"] == ["weather"]
    message = create(client, **fields)
    assert (message.stop_reason, message.content) == ("max_tokens", [])


def test_structured_output_is_parsed_by_the_client(client):
    class Capital(pydantic.BaseModel):
        city: Literal["Paris", "Rome"]
        sure: bool

    assert isinstance(client.messages.parse(**ask(), output_format=Capital).parsed_output, Capital)


def test_a_tool_that_only_code_may_call_is_not_offered(client):
    tools = [TOOLS[0] | {"allowed_callers": ["code_execution_20250825"]}]
    reply = client.beta.messages.with_raw_response.create(**ask(max_tokens=1), tools=tools)
    assert "tools[0] is left out" in reply.headers["X-Tercet-Warning"]
    assert prompt_tokens(reply.parse()) == prompt_tokens(create(client, max_tokens=1))


def test_a_last_message_of_the_assistants_is_continued(pool, client):
    messages = [*QUESTION, {"role": "assistant", "content": "The capital of"}]
    message = both_ways(client, messages=messages)
    assert message.content[0].text == " France is Paris."
    assert client.messages.count_tokens(model="smol", messages=messages).input_tokens == prompt_tokens(
        message
    )
    as_on_vllm = {"continue_final_message": True, "add_generation_prompt": False}
    chat = client_of(pool.gateway, KEY).chat.completions.create(
        model="smol", messages=messages, temperature=0, extra_body=as_on_vllm
    )
    assert chat.choices[0].message.content == " France is Paris."
    empty = create(client, messages=[*QUESTION, {"role": "assistant", "content": []}])
    assert summary(empty) == summary(create(client))


def test_the_schema_of_the_answer_is_counted(client):
    fields = {"output_config": {"format": {"type": "json_schema", "schema": WEATHER}}}
    counted = client.messages.count_tokens(model="smol", messages=QUESTION, **fields).input_tokens
    assert counted == prompt_tokens(create(client, **fields, max_tokens=1))


@pytest.mark.parametrize("stream", [False, True])
def test_a_prompt_beyond_the_context_is_counted_and_refused_in_anthropics_words(client, stream):
    long = said("word " * CONTEXT)
    count = client.messages.count_tokens(model="smol", messages=long).input_tokens
    error = refusal(anthropic.BadRequestError, client.messages.create, **ask(messages=long, stream=stream))
    assert error.message == f"prompt is too long: {count} tokens > {CONTEXT - 1} maximum"


def test_a_prompt_too_long_to_tokenise_for_an_answer_is_still_counted(client):
    huge = said("word " * 30_000)
    assert client.messages.count_tokens(model="smol", messages=huge).input_tokens > 30_000
    error = refusal(anthropic.BadRequestError, client.messages.create, **ask(messages=huge))
    assert re.match(r"prompt is too long: .* characters", error.message)


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"max_tokens": None}, "max_tokens"),
        ({"max_tokens": -1}, "max_tokens"),
        ({"messages": [*QUESTION, {"role": "assistant", "content": [USE]}]}, "messages"),
        ({"messages": BEGUN, "tools": TOOLS, "tool_choice": {"type": "any"}}, "messages"),
        ({"messages": BEGUN, "output_format": {"type": "json_schema", "schema": WEATHER}}, "messages"),
        ({"messages": said([CITED])}, "messages[0].content[0].citations"),
        ({"tools": [*TOOLS, {"type": "bash_20250124", "name": "bash"}]}, "tools[2]"),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "tools[0]"),
        ({"mcp_servers": [{"type": "url", "name": "wiki", "url": "http://127.0.0.1:1"}]}, "mcp_servers"),
        ({"output_config": {"effort": "hgih"}}, "output_config.effort"),
        ({"output_config": {"fromat": {}}}, "output_config.fromat"),
        ({"thinking": {"type": "adaptive", "display": "omited"}}, "thinking.display"),
        ({"lora_path": "sql"}, "lora_path"),
        ({"messages": [{"role": "system", "content": []}]}, "messages"),
        ({"messages": said([{"type": "compaction"}])}, "messages[0].content[0]"),
        ({"messages": said([{"type": "text"}])}, "messages[0].content[0].text"),
        ({"messages": said([{"type": "tool_result"}])}, "messages[0].content[0].tool_use_id"),
        ({"messages": said(7)}, "messages[0].content"),
        ({"system": [{"type": "tool_result"}]}, "system[0]"),
        ({"tools": [{"input_schema": {}}]}, "tools[0].name"),
        ({"tools": TOOLS, "tool_choice": {"type": "tool"}}, "tool_choice.name"),
        ({"tools": TOOLS, "tool_choice": {"type": "tool", "name": "other"}}, "tool_choice"),
        ({"tool_choice": {"type": "any"}}, "tool_choice"),
        (
            {"output_config": {"format": {"type": "json_schema", "schema": {"type": 1}}}},
            "output_config.format.schema",
        ),
        ({"context_management": {"edits": [{"type": "compact_20260112"}]}}, "context_management"),
        ({"container": "one"}, "container"),
        ({"safeguards": [{"type": "dangerous_tool_use"}]}, "safeguards"),
        ({"stop": ["x"]}, "stop"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(client, fields, param):
    error = refusal(anthropic.BadRequestError, client.messages.create, **ask(extra_body=fields))
    assert (error.type, error.param) == ("invalid_request_error", param) and param in error.message


def test_a_key_comes_in_either_header(pool):
    def count(**credentials):
        client = anthropic_client(pool.gateway.url, **credentials)
        return client.messages.count_tokens(model="smol", messages=QUESTION).input_tokens

    assert count(api_key=KEY) == count(auth_token=KEY)
    both = {"Authorization": "Bearer for-another-server", "x-api-key": KEY}
    assert http.get(f"{pool.gateway.url}/v1/models", headers=both).status_code == 200
    assert refusal(anthropic.AuthenticationError, count, api_key="wrong").type == "authentication_error"
    reply = http.post(f"{pool.gateway.url}/v1/messages", content=json.dumps(ask()))
    assert reply.status_code == 401 and reply.json()["type"] == "error" and "x-api-key" in reply.text


def test_models_are_listed_and_an_unknown_one_is_not_found(client):
    (listed,) = client.models.list()
    model = ModelInfo.model_validate_json(client.models.with_raw_response.retrieve("smol").http_response.text)
    assert (listed.id, model.max_input_tokens) == ("smol", CONTEXT)
    for call in (client.messages.create, client.messages.count_tokens):
        fields = {"model": "other", "messages": QUESTION, "extra_body": {"max_tokens": 1}}
        fields |= {"max_tokens": 1} if call == client.messages.create else {}
        assert refusal(anthropic.NotFoundError, call, **fields).type == "not_found_error"


def test_closing_a_stream_stops_the_worker(pool, client):
    (decode,) = pool.decode
    before = decode.metric("tercet_worker_tokens_total", kind="sampled")
    with client.messages.stream(**ask(max_tokens=400, extra_body={"logit_bias": {"2": -100}})) as stream:
        next(iter(stream.text_stream))
    wait_idle(decode)
    assert 0 < decode.metric("tercet_worker_tokens_total", kind="sampled") - before < 390


def test_an_error_has_its_code_and_the_requests_id_where_the_client_looks(client):
    with pytest.raises(anthropic.NotFoundError) as caught:
        client.messages.create(**ask(model="other"))
    assert caught.value.error_code == "model_not_found"
    assert caught.value.body["request_id"] == caught.value.request_id is not None


async def test_an_unavailable_pool_is_overloaded_to_the_client(monkeypatch):
    async def unavailable(*_):
        raise shutting_down()

    monkeypatch.setattr(ModelRegistry, "find", unavailable)
    async with ScriptedWorker() as decode, gateway_inside(StaticWorkers(decode=[decode.address])) as gateway:
        await gateway.ready()
        create = anthropic_client(str(gateway.http.base_url)).messages.create
        error = await asyncio.to_thread(refusal, anthropic.OverloadedError, create, **ask())
        assert error.type == "overloaded_error"
        assert (await gateway.complete("a")).status_code == 503


async def test_a_silent_stream_gets_pings_and_a_failure_ends_it_with_an_error(monkeypatch):
    monkeypatch.setattr(sse, "KEEPALIVE_SECONDS", 0.05)
    body = {"model": "smol", "messages": QUESTION, "max_tokens": 9, "stream": True}
    async with ScriptedWorker() as decode, gateway_inside(StaticWorkers(decode=[decode.address])) as gateway:
        await gateway.ready()
        async with gateway.http.stream("POST", "/v1/messages", json=body) as reply:
            start = await decode.next_start()
            decode.send(start, tokens=[81], failure={"code": "CODE_INVALID", "message": "no more"})
            events = named_events((await reply.aread()).decode())
    assert [event["type"] for event in events[:2]] == ["message_start", "ping"]
    assert [event["delta"]["text"] for event in events if "delta" in event] == ["a"]
    assert ErrorResponse.model_validate(events[-1], strict=True).error.message == "no more"


async def test_a_fault_of_the_gateways_own_ends_a_stream_with_an_error_too(monkeypatch):
    monkeypatch.setattr(sse, "KEEPALIVE_SECONDS", 0.05)
    monkeypatch.setattr(MessageReply, "on_text", None)
    body = {"model": "smol", "messages": QUESTION, "max_tokens": 9, "stream": True}
    async with ScriptedWorker() as decode, gateway_inside(StaticWorkers(decode=[decode.address])) as gateway:
        await gateway.ready()
        async with gateway.http.stream("POST", "/v1/messages", json=body) as reply:
            await decode.answer()
            events = named_events((await reply.aread()).decode())
        assert gateway.metric("tercet_gateway_errors_total", code="internal_error") == 1
    assert ErrorResponse.model_validate(events[-1], strict=True).error.type == "api_error"
