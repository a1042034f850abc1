"""A bad request gets an error object that names its fault, before any stream starts."""

import gzip
import json

import openai
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gateway.harness import QUESTION, client_of, http, tokens
from support.processes import SMOL, running_pool
from tercet_gateway.http.common.body import MAX_BODY_BYTES
from tercet_gateway.http.completions.request import ChatBody, CompletionBody

CONTEXT = 64
CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
GOOD = {CHAT: {"model": "smol", "messages": QUESTION}, COMPLETIONS: {"model": "smol", "prompt": "a"}}
CALL = {"id": "1", "type": "function", "function": {"name": "look", "arguments": "{}"}}


@pytest.fixture(scope="module")
def gateway():
    with running_pool([SMOL.model_copy(update={"max_context": CONTEXT})], prefill=0) as pool:
        yield pool.gateway


def refusal(reply):
    assert reply.headers["content-type"].startswith("application/json")
    error = reply.json()["error"]
    assert set(error) == {"message", "type", "param", "code"} and 0 < len(error["message"]) < 300
    return reply.status_code, error["code"], error["param"]


def post(gateway, path, **fields):
    return http.post(gateway.url + path, json=GOOD[path] | {"stream": True} | fields)


@pytest.mark.parametrize("path", [CHAT, COMPLETIONS])
def test_values_out_of_range(gateway, path):
    bad = {
        "temperature": [-1, 2.1, "1", True],
        "top_p": [1.1],
        "top_k": [-2, 1.5, 2**40],
        "min_p": [-0.1],
        "n": [0, 129],
        "seed": [2**64, "x"],
        "max_tokens": [-1, True, *([0] if path == CHAT else [])],
        "max_completion_tokens": [0],
        "presence_penalty": [3],
        "frequency_penalty": [-3],
        "repetition_penalty": [0],
        "stop": [3, ["x"] * 33],
        "logit_bias": [[], {"a": 1}, {"-1": 1}, {"²": 1}, {"1": 101}, {"1": "1"}, {"49152": 1}],
        "stream": ["yes"],
        "stream_options": [True],
        "logprobs": [21],
        "model": [1],
    }
    for name, values in bad.items():
        for value in values:
            assert refusal(post(gateway, path, **{name: value})) == (400, "invalid_value", name), value


def test_what_would_change_the_answer_is_never_ignored(gateway):
    only_for_chat = {
        "tools": [{"type": "function", "function": {"name": "look"}}],
        "tool_choice": "required",
        "response_format": {"type": "json_object"},
        "reasoning_effort": "high",
        "chat_template_kwargs": {"enable_thinking": False},
        "continue_final_message": True,
    }
    unsupported = {
        "functions": [{"name": "look"}],
        "modalities": ["text", "audio"],
        "web_search_options": {},
        "suffix": "x",
        "best_of": 2,
        "min_tokens": 1,
        "add_generation_prompt": False,
    }
    for path in GOOD:
        for name, value in (unsupported | ({"echo": True} if path == CHAT else only_for_chat)).items():
            assert refusal(post(gateway, path, **{name: value})) == (400, "unsupported_parameter", name)
        for name in ("guided_json", "cache_salt", "temprature", "lora_path", "lora_request", "adapter_id"):
            assert refusal(post(gateway, path, **{name: 1})) == (400, "unknown_parameter", name)


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"reasoning_effort": "hgih"}, "reasoning_effort"),
        ({"response_format": {"type": "json_object", "schema": {}}}, "response_format.schema"),
        ({"response_format": {"type": "text", "json_schema": {}}}, "response_format.json_schema"),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"shema": {}}}},
            "response_format.json_schema.shema",
        ),
        ({"stream_options": {"include_usag": True}}, "stream_options.include_usag"),
        ({"prompt_cache_options": {"prewarn": True}}, "prompt_cache_options.prewarn"),
        ({"continue_final_message": True}, "continue_final_message"),
        ({"continue_final_message": True, "add_generation_prompt": True}, "add_generation_prompt"),
    ],
)
def test_a_mistake_within_an_option_is_named(gateway, fields, param):
    assert refusal(post(gateway, CHAT, **fields))[::2] == (400, param)


@pytest.mark.parametrize("path", [CHAT, COMPLETIONS])
def test_values_that_ask_for_nothing_change_nothing(gateway, path):
    def choices(**fields):
        return post(gateway, path, stream=False, max_tokens=2, n=2, seed=1, **fields).json()["choices"]

    defaults = {
        "best_of": 2,
        "add_generation_prompt": True,
        "chat_template_kwargs": {},
        "continue_final_message": False,
        "include_stop_str_in_output": False,
        "length_penalty": 1.0,
        "min_tokens": 0,
        "skip_special_tokens": True,
        "stop_token_ids": [],
        "use_beam_search": False,
    }
    assert choices(**defaults) == choices()


@pytest.mark.parametrize(
    ("name", "value", "nothing"),
    [
        ("images", ["aGk="], []),
        ("prefix", True, False),
        ("partial", True, False),
        ("audio", {"id": "1"}, None),
        ("tools", [{"function": {"name": "look"}}], []),
    ],
)
def test_a_message_field_that_would_change_the_answer_is_never_ignored(gateway, name, value, nothing):
    def ask(value):
        return post(
            gateway, CHAT, max_tokens=1, messages=[{"role": "assistant", "content": "a", name: value}]
        )

    assert refusal(ask(value)) == (400, "unsupported_parameter", f"messages[0].{name}")
    assert ask(nothing).status_code == 200


@pytest.mark.parametrize(
    ("messages", "code", "param"),
    [
        (None, "missing_required_parameter", "messages"),
        ([], "invalid_value", "messages"),
        (["hello"], "invalid_value", "messages[0]"),
        ([{"content": "x"}], "missing_required_parameter", "messages[0].role"),
        ([{"role": "robot", "content": "x"}], "invalid_value", "messages[0].role"),
        ([{"role": "user"}], "invalid_value", "messages[0].content"),
        ([{"role": "user", "content": [{"type": "image_url"}]}], "invalid_value", "messages[0].content"),
        ([{"role": "user", "content": [{"type": "text"}]}], "invalid_value", "messages[0].content"),
        ([{"role": "user", "content": "x", "tool_calls": [CALL]}], "invalid_value", "messages[0].tool_calls"),
        (
            [{"role": "assistant", "content": [{"type": "tool_use"}]}, *QUESTION],
            "invalid_value",
            "messages[0].content",
        ),
        (
            [{"role": "assistant", "tool_calls": [CALL | {"id": 1}]}],
            "invalid_value",
            "messages[0].tool_calls[0].id",
        ),
        ([{"role": "user", "content": "word " * 100}], "context_length_exceeded", "messages"),
        ([{"role": "user", "content": "word " * 1_000_000}], "context_length_exceeded", "messages"),
    ],
)
def test_bad_messages(gateway, messages, code, param):
    assert refusal(post(gateway, CHAT, messages=messages)) == (400, code, param)


@pytest.mark.parametrize(
    "prompt", ["", [], [[]], [-1], [49152], [2**70], [1, "a"], [1.5], [True], {}, ["a"] * 129]
)
def test_bad_prompts(gateway, prompt):
    assert refusal(post(gateway, COMPLETIONS, prompt=prompt)) == (400, "invalid_value", "prompt")


def test_the_context_can_be_filled_but_not_passed(gateway):
    def ask(length, **fields):
        return post(gateway, COMPLETIONS, prompt=tokens(length, 0), stream=False, ignore_eos=True, **fields)

    for limit in (None, 1, 2**70):
        assert refusal(ask(CONTEXT, max_tokens=limit)) == (400, "context_length_exceeded", "prompt")
    limits = ({}, {"max_tokens": 32_000}, {"max_completion_tokens": 2**70})
    chats = [post(gateway, CHAT, stream=False, ignore_eos=True, **limit) for limit in limits]
    for reply in (*(ask(CONTEXT - 2, max_tokens=limit) for limit in (None, 2, 3, 2**70)), *chats):
        assert reply.json()["usage"]["total_tokens"] == CONTEXT
        assert reply.json()["choices"][0]["finish_reason"] == "length"


@pytest.mark.parametrize(
    "body", [b"", b"{", b"[]", b"\xff", b'{"n": NaN}', b'{"prompt": "\\ud800"}', b"[" * 9999], ids=range(7)
)
def test_bodies_that_are_not_json_objects(gateway, body):
    assert refusal(http.post(gateway.url + COMPLETIONS, content=body)) == (400, "invalid_json", None)


def test_a_body_saved_with_a_bom_and_crlf_is_read(gateway):
    text = json.dumps(GOOD[COMPLETIONS] | {"max_tokens": 1}, indent=1).replace("\n", "\r\n")
    assert http.post(gateway.url + COMPLETIONS, content=text.encode("utf-8-sig")).status_code == 200


def test_a_body_over_the_limit_is_refused_compressed_or_not(gateway):
    body, url, packed = b" " * (MAX_BODY_BYTES + 1), gateway.url + CHAT, {"Content-Encoding": "gzip"}
    assert refusal(http.post(url, content=body)) == (413, "request_too_large", None)
    assert refusal(http.post(url, content=gzip.compress(body, 1), headers=packed))[0] == 413
    assert refusal(http.post(url, content=b"not gzip", headers=packed))[0] == 400


def test_the_official_client_understands_errors(gateway):
    with pytest.raises(openai.NotFoundError, match="this pool serves smol") as raised:
        client_of(gateway).chat.completions.create(model="other", messages=QUESTION, stream=True)
    assert (raised.value.code, raised.value.param) == ("model_not_found", "model")
    assert refusal(http.get(gateway.url + CHAT)) == (405, "method_not_allowed", None)


def test_clients_cannot_create_series(gateway):
    def series_after(numbers):
        for number in numbers:
            assert post(gateway, CHAT, model=f"model-{number}").status_code == 404
            assert refusal(http.get(f"{gateway.url}/path-{number}"))[1] == "unknown_url"
        return len(gateway.samples())

    assert series_after([0]) == series_after(range(1, 100))
    assert gateway.metric("tercet_gateway_errors_total", code="unknown_url") == 100


KEYS = st.sampled_from(["role", "content", "type", "text", "tool_calls", "function", "name", "id", "1"])
VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False, allow_infinity=False)
    | KEYS
    | st.just("user"),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=6,
)
FIELDS = sorted(
    (ChatBody.model_fields | CompletionBody.model_fields).keys()
    - {"n", "max_tokens", "max_completion_tokens"}
)


@settings(derandomize=True, deadline=None, max_examples=150, database=None)
@given(path=st.sampled_from(sorted(GOOD)), name=st.sampled_from(FIELDS), value=VALUES)
def test_no_value_is_a_server_error(gateway, path, name, value):
    reply = post(gateway, path, max_tokens=1, **{name: value})
    assert reply.status_code == 200 or refusal(reply)[0] in (400, 404)
