"""Every field of the official SDKs' requests has an effect, is refused, gets a warning, or is listed here.

So a field that a new version of an SDK adds, at any depth, fails this test until someone has decided on it.
"""

from dataclasses import replace
from typing import Literal, Required, get_args

import pytest
from anthropic.types import MessageCountTokensParams, MessageCreateParams
from anthropic.types.beta import MessageCountTokensParams as BetaCountParams
from anthropic.types.beta import MessageCreateParams as BetaCreateParams
from openai.types import CompletionCreateParams
from openai.types.chat import CompletionCreateParams as ChatCreateParams
from openai.types.chat.completion_create_params import CompletionCreateParamsStreaming
from typing_extensions import TypedDict

from support.pictures import for_text_model
from support.sdk_fields import sdk_fields
from tercet_gateway.http.completions.request import ChatBody, CompletionBody, parse_request
from tercet_gateway.http.messages.request import parse_count_body, parse_message_body
from tercet_gateway.types.errors import RequestError

REQUESTS = {
    "chat": (ChatCreateParams, lambda fields: parse_request(ChatBody, fields)),
    "completions": (CompletionCreateParams, lambda fields: parse_request(CompletionBody, fields)),
    "messages": (MessageCreateParams, parse_message_body),
    "beta messages": (BetaCreateParams, parse_message_body),
    "count": (MessageCountTokensParams, parse_count_body),
    "beta count": (BetaCountParams, parse_count_body),
}
# How the paths of fields without an effect end, by the reason.
WITHOUT_EFFECT = {
    "every prompt is cached": (
        *("cache_control", "prompt_cache_breakpoint", "prompt_cache_key", "prompt_cache_retention"),
        *("prompt_cache_options.mode", "prompt_cache_options.ttl", "diagnostics"),
    ),
    "it is for the vendor's accounts and records": (
        *("metadata", "store", "safety_identifier", "user", "billing_policy", "inference_geo"),
        *("fallback_credit_token", "json_schema.name"),
    ),
    "it bears only on when and how the same answer comes": (
        *("prediction", "speed", "server_timeout_minutes", "include_obfuscation", "eager_input_streaming"),
    ),
    "the pool never declines a request for its content": ("fallbacks",),
    "it records where an earlier reply came from": ("[text].citations", "caller", "toolset_name"),
    "only the vendor can read or check it": ("signature", "[redacted_thinking].data", "block_binding"),
    "a named tool is called once anyway": ("tool_choice[tool].disable_parallel_tool_use",),
    "a tool that a system message adds is offered from there on": ("definition[custom].defer_loading",),
    "it acts on a history that no sample has, and the tests of Claude Code cover it": (
        *("[clear_thinking_20251015].keep", "clear_at", "[tool_addition].tool[tool_reference].name"),
    ),
    "the whole object is left out or ignored, with a warning": (
        *("_tool_use]", "_tool_result]", "task_budget", "budget_tokens"),
        *("[tool_search_tool_bm25_20251119]", "[tool_search_tool_regex_20251119]"),
        *("[tool_search_tool_bm25]", "[tool_search_tool_regex]"),
        *("[tool_result].content[image]", "[tool_result].content[browser_state]"),
        *("source[base64]", "source[url]", "source[file]", "source[content].content[image]"),
    ),
}
_LISTED = tuple(
    "." * ending[0].isalpha() + ending for endings in WITHOUT_EFFECT.values() for ending in endings
)


def is_listed(path):
    return f".{path}".endswith(_LISTED)


def outcome(name, fields):
    """All that the gateway acts on, or None if it refuses the request."""
    fields, warnings = dict(fields), []
    if "messages" in fields:
        fields["messages"] = [*fields["messages"], {"role": "user", "content": "Go on."}]
        tools = [
            {"function": {"name": it}} if name == "chat" else {"name": it, "input_schema": {}} for it in "ab"
        ]
        fields.setdefault("tools", tools)
    try:
        body = REQUESTS[name][1](fields)
        inference = for_text_model(body.to_request(warnings), warnings)
    except RequestError:
        return None
    if not inference.sampling.seeded:
        inference = replace(inference, sampling=replace(inference.sampling, seed=0))
    for_reply = {
        "stream": True,
        "service_tier": True,
        "stream_options": {"include_usage"},
        "thinking": {"display"},
    }
    warnings = [it for it in warnings if "is not known" not in it]  # Nobody has decided on such a field.
    return inference, warnings, body.model_dump(include=for_reply)


def ignored_fields(name):
    """Those for which no value changes anything. The fields of an object that is refused are not ignored."""
    kind, accepted = REQUESTS[name][0], 0
    fields = list(sdk_fields((get_args(kind) or [kind])[-1], lambda path: not is_listed(path)))
    parents = {field.path.rpartition(".")[0] for field in fields}  # Their own fields are judged instead.
    for field in fields:
        if is_listed(field.path) or field.path in parents or not (usual := outcome(name, field.without)):
            continue
        accepted += 1
        is_tag = field.path.endswith((".type", ".role")) or field.given == [field.without]
        if not is_tag and all(outcome(name, given) == usual for given in field.given):
            yield field.path
    assert accepted > 10, "the sample requests are refused, so nothing was checked"


@pytest.mark.parametrize("name", REQUESTS)
def test_no_field_is_ignored_in_silence(name):
    assert list(ignored_fields(name)) == []


def test_a_new_field_deep_in_a_request_is_noticed(monkeypatch):
    class NewText(TypedDict, total=False):
        type: Required[Literal["text"]]
        text: Required[str]
        translate: bool

    class NewMessage(TypedDict):
        role: Required[Literal["user"]]
        content: Required[list[NewText]]

    class NewParams(CompletionCreateParamsStreaming, total=False):
        messages: Required[list[NewMessage]]

    monkeypatch.setitem(REQUESTS, "chat", (NewParams, REQUESTS["chat"][1]))
    assert list(ignored_fields("chat")) == ["messages[user].content[text].translate"]
