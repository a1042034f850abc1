"""Each field of the official SDK's Responses request, at any depth, is honoured or refused by name.

A field that a later SDK adds fails here until it is one of these, or is listed with the reason why not.
"""

import copy
import fnmatch
import re
from types import SimpleNamespace

from openai.types.responses.response_create_params import ResponseCreateParamsStreaming

from support.pictures import for_text_model
from support.sdk_fields import sdk_fields
from tercet_gateway.http.responses.preparation import prepare
from tercet_gateway.http.responses.request import parse_response_body
from tercet_gateway.types.errors import RequestError
from tercet_gateway.types.tools import ToolInfo, ToolListResult

NO_EFFECT = [
    # Who asks, and how the service stores, caches or pads what it is sent.
    *("user", "safety_identifier", "store", "storage_routing", "access_programs", "stream_options"),
    *("prompt_cache_key", "prompt_cache_retention", "*.prompt_cache_breakpoint", "image"),
    *(f"prompt_cache_options.{name}" for name in ("comparison_response_id", "mode", "ttl")),
    # A schema's name is only a label.
    "*text.format(json_schema).name",
    # An item's record of how it came about, which no template shows.
    *(f"input(*).{name}" for name in ("id", "status", "phase", "caller", "async", "container_id")),
    *("input(*).content(output_text).annotations", "input(*).content(output_text).logprobs"),
    # Tools are listed anew for each response.
    "input(mcp_list_tools).*",
    # The model is shown an error's message.
    "input(mcp_call).error(*).code",
]
WHOLE = [
    # Each of these is refused or left out whole, with a warning, whatever it holds.
    *("background_options", "context_management", "conversation", "moderation", "prompt"),
    "*reasoning.experimental",
    "*network_policy(allowlist)",
    *(f"*({kind})" for kind in ("input_image", "input_file", "input_audio", "input_video*", "image")),
    *(f"*({kind}*)" for kind in ("apply_patch", "clock", "compaction", "computer", "file_search")),
    *(f"*({kind}*)" for kind in ("image_generation", "item_reference", "local_shell", "program")),
    *(f"*({kind}*)" for kind in ("reasoning_deadline", "shell", "video", "web_search")),
]


def among(patterns, path):
    path = path.replace("[", "(").replace("]", ")")
    return any(fnmatch.fnmatch(path, pattern) for pattern in patterns)


async def outcome(request):
    """All that a request leads to, or the error."""

    async def listing(server, tenant):
        return ToolListResult(
            [ToolInfo("a", server, {}, {"readOnlyHint": True}), ToolInfo("python", server, {})]
        )

    pool = SimpleNamespace(
        servers={"": None, "a": None, "b": "a"}, settings=SimpleNamespace(max_calls=64), listing=listing
    )
    warnings = []
    try:
        body = parse_response_body(
            {"model": "m", "instructions": "Help.", "input": "Go.", "seed": 1} | by_client(request)
        )
        ready = await prepare(body, pool, "", warnings)
        question = for_text_model(ready.inference, warnings)
    except RequestError as error:
        return error
    warnings = [it for it in warnings if "is not known" not in it]  # Nobody has decided on such a field.
    return SimpleNamespace(question=question, asking=ready.tool_set.needing_approval, warnings=warnings)


def by_client(value):
    """A search for tools is left out unless the client runs it."""
    if isinstance(value, list):
        return [by_client(it) for it in value]
    if not isinstance(value, dict):
        return value
    kind = str(value.get("type"))
    default = {"execution": "client"} if kind.startswith("tool_search") else {}
    default |= {"call_id": "a"} if kind.startswith("tool_search_") else {}
    return default | {key: by_client(it) for key, it in value.items()}


def with_nonsense(field):
    """The field's least request, in which it has a value of no type that the API knows."""
    request = holder = copy.deepcopy(field.without)
    *parents, name = re.sub(r"\[\w+]", "", field.path).split(".")
    for parent in parents:
        holder = holder[parent][0] if isinstance(holder[parent], list) else holder[parent]
    holder[name] = [[0.5]]
    return request, name


async def test_each_field_is_honoured_or_refused():
    """Some fields matter only beside others. A wrong value that is refused shows that they are read."""
    unnoticed, walked = [], 0
    for field in sdk_fields(ResponseCreateParamsStreaming, lambda path: not among(NO_EFFECT + WHOLE, path)):
        if among(NO_EFFECT, field.path) or field.path.endswith((".type", ".role")):
            continue
        walked += 1
        base, outcomes = await outcome(field.without), [await outcome(it) for it in field.given]
        request, name = with_nonsense(field)
        error = await outcome(request)
        named = isinstance(error, RequestError) and name in error.param
        unknown = named and error.code == "unknown_parameter" and not among(WHOLE, field.path)
        changes = not isinstance(base, RequestError) and any(it != base for it in outcomes)
        if unknown or not (changes or named):
            unnoticed.append(field.path)
    assert not unnoticed and walked > 300


async def test_what_is_not_walked_is_refused_or_warned_of():
    silent = []
    for field in sdk_fields(ResponseCreateParamsStreaming):
        holder, _, name = field.path.rpartition(".")
        if name == "type" and among(WHOLE, holder) and not among(NO_EFFECT, holder.rpartition("[")[0]):
            result = await outcome(field.without)
            if not (isinstance(result, RequestError) or result.warnings):
                silent.append(field.path)
    assert not silent
