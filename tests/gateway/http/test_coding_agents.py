"""Requests in the shapes that Codex CLI and Claude Code send: as prompts of each family, and to a pool."""

import json
import re
from types import SimpleNamespace

import jsonschema
import pytest
from openai.types.responses import Response
from tokenizers import Tokenizer

from gateway.harness import http
from support.anthropic_wire import anthropic_client, valid_events
from support.checkpoints import END_OF_TURN, write_checkpoint
from support.pictures import for_text_model
from support.processes import running_pool
from support.tool_models import FAMILIES, write_family
from tercet_core.settings.process import ModelSettings
from tercet_gateway.agent.turn import GeneratedCall
from tercet_gateway.http.messages.request import parse_message_body
from tercet_gateway.http.responses.items import ResponseOutput, SearchCallItem
from tercet_gateway.http.responses.preparation import prepare
from tercet_gateway.http.responses.request import parse_response_body
from tercet_gateway.text.model import ModelText

CONTEXT = 4096
ALTERNATING = """{% for m in messages if m.role in ('user', 'assistant') and not m.tool_calls %}
{{ raise_exception('take turns') if (m.role == 'user') != (loop.index0 is even) else '' }}{% endfor %}"""


def fields(required, **properties):
    return {"type": "object", "properties": properties, "required": required, "additionalProperties": False}


TEXT = {"type": "string"}
QUERY = fields(["q"], q=TEXT)
RUN = fields(["line"], line=TEXT, seconds={"type": "number"}, words={"type": "array", "items": TEXT})


def function(name, parameters=QUERY):
    return {"type": "function", "name": name, "strict": False, "parameters": parameters}


def namespace(name, *tools):
    return {"type": "namespace", "name": name, "description": f"All of {name}.", "tools": list(tools)}


def item(role, *parts):
    kind = "output_text" if role == "assistant" else "input_text"
    content = [{"type": kind, "text": part} if isinstance(part, str) else part for part in parts]
    return {"type": "message", "id": "msg_1", "role": role, "content": content}


PHOTO = {"type": "input_image", "image_url": "data:image/png;base64,AAAA", "detail": "high"}
PATCH = {
    "type": "custom",
    "name": "patch",
    "format": {"type": "grammar", "syntax": "lark", "definition": 'start: "+" /.*/'},
}
FOUND = {"type": "tool_search_output", "call_id": "s", "execution": "client"}
FOUND["tools"] = [namespace("mcp__wiki", function("lookup") | {"defer_loading": True})]
SEARCH = {"type": "tool_search_call", "call_id": "s", "execution": "client", "arguments": {"q": "wiki"}}
OPENING = [
    item("developer", "Mend code."),
    item("developer", "Ask first.", "No network."),
    item("user", "In /src."),
]


def codex(*history, **changes):
    return {
        "model": "tiny",
        "stream": True,
        "input": [*OPENING, item("user", "Fix the build."), *history],
        "tools": [
            function("run", RUN),
            PATCH,
            namespace("team", function("tell"), function("lookup")),
            {"type": "tool_search", "execution": "client", "parameters": QUERY},
            {"type": "web_search", "external_web_access": False},
        ],
        "tool_choice": "auto",
        "parallel_tool_calls": True,
        "reasoning": {"effort": "medium", "summary": "auto", "context": "all_turns"},
        "text": {"verbosity": "low"},
        "store": False,
        "include": ["reasoning.encrypted_content"],
        "prompt_cache_key": "thread-1",
        "client_metadata": {"turn_id": "turn-1"},
    } | changes


async def from_codex(request):
    pool = SimpleNamespace(servers={}, settings=SimpleNamespace(max_calls=0))
    return (await prepare(parse_response_body(request), pool, "", [])).inference


def names(question):
    return [tool.name for tool in question.tools]


def in_order(text, *parts):
    return re.search(".*".join(map(re.escape, parts)), text, re.DOTALL)


@pytest.fixture(scope="module", params=FAMILIES)
def prompt_of(request, tmp_path_factory):
    """Like Mistral's own, these templates insist that the user and the assistant take turns."""
    folder = write_family(tmp_path_factory.mktemp("family"), request.param)
    strict = request.param.startswith(("mistral", "built-in"))
    text = ModelText(folder, "test", ALTERNATING * strict + FAMILIES[request.param][0])

    def prompt(question):
        tokens = text.encode_chat(
            for_text_model(question, []).messages, CONTEXT, question.tools, question.template_options
        ).tokens
        return b"".join(map(text.tokenizer.piece, tokens)).decode()

    return prompt


@pytest.mark.parametrize("changes", [{}, {"tools": []}], ids=["turn", "compaction"])
async def test_every_family_shows_a_session_of_codex(prompt_of, changes):
    thought = {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "Hm."}]}
    history = [
        thought | {"encrypted_content": None},
        {"type": "function_call", "call_id": "a", "name": "run", "arguments": '{"line": "make"}'},
        {"type": "custom_tool_call", "call_id": "b", "name": "patch", "input": "minus one"},
        {
            "type": "function_call",
            "call_id": "c",
            "namespace": "team",
            "name": "tell",
            "arguments": '{"q": "cut',
        },
        {"type": "function_call_output", "call_id": "c", "output": "Not parsed."},
        {"type": "function_call_output", "call_id": "a", "output": [PHOTO]},
        {"type": "custom_tool_call_output", "call_id": "b", "output": "Patched."},
        item("developer", "Now with network."),
        item("assistant", "Nearly."),
        item("assistant", "Done."),
        item("user", "Like this?", PHOTO),
        item("user", "Never mind."),
        {"type": "function_call_output", "namespace": "team", "name": "tell", "output": "Unasked news."},
    ]
    prompt = prompt_of(await from_codex(codex(*history, **changes)))
    calls = "make", "minus one", "cut", "[image left out", "Patched.", "Not parsed."
    one_a_turn = "make", "[image left out", "minus one", "Patched.", "cut", "Not parsed."
    after = (
        "Now with network.",
        "Nearly.\nDone.",
        "Like this?\n[image left out",
        "Never mind.",
        "Unasked",
    )
    shown = one_a_turn if "ipython" in prompt else calls
    assert in_order(prompt, "In /src.", "Fix the build.", *shown, *after)
    assert "Mend code.\n\nAsk first.\nNo network." in prompt


async def test_codex_brings_tools_in_its_history_and_may_bring_one_again():
    assert names(await from_codex(codex())) == ["run", "patch", "tell", "lookup", "tool_search"]
    question = await from_codex(codex(SEARCH, FOUND, SEARCH, FOUND))
    assert names(question) == ["run", "patch", "tell", "team__lookup", "tool_search", "mcp__wiki__lookup"]
    assert question.messages[-2].tool_calls == (("s", "tool_search", {"q": "wiki"}),)
    assert question.messages[-1].text == "These tools can now be called: lookup"
    first = {"type": "additional_tools", "role": "developer", "tools": [namespace("functions", PATCH)]}
    assert names(await from_codex(codex(input=[first, *OPENING], tools=None))) == ["patch"]


def test_a_search_with_an_endless_number_is_still_json():
    call = GeneratedCall("tool_search", arguments='{"limit": 1e999}', complete=True)
    search = SearchCallItem(ResponseOutput(), call)
    search.on_delta(call, call.arguments)
    assert json.loads(json.dumps(search.fields, allow_nan=False))["arguments"]["limit"] > 1e300


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = write_checkpoint(tmp_path_factory.mktemp("tiny"), max_position_embeddings=CONTEXT)
    config = (folder / "config.json").read_text()
    (write_family(folder, "qwen3") / "config.json").write_text(config)
    return folder


@pytest.fixture(scope="module")
def pool(folder):
    with running_pool([ModelSettings(name="tiny", source=str(folder))]) as running:
        yield running


@pytest.fixture(scope="module")
def steering(folder):
    """Makes random weights think for a few tokens, keep strings and objects short, and end when they may."""
    token = Tokenizer.from_file(str(folder / "tokenizer.json")).token_to_id
    wishes = {"<think>": 100, '"': 90, "</think>": 78, "}": 30}
    biases = {str(token(text)): bias for text, bias in wishes.items()} | {str(END_OF_TURN): 100}
    return {"temperature": 0, "frequency_penalty": 2, "logit_bias": biases}


def ask_as_codex(pool, request):
    reply = http.post(f"{pool.gateway.url}/v1/responses", json=request, headers={"originator": "codex_exec"})
    assert reply.status_code == 200, reply.text
    stream = [json.loads(line[6:]) for line in reply.text.splitlines() if line.startswith("data: ")]
    response = Response.model_validate(stream[-1]["response"])
    done = [event["item"] for event in stream if event["type"] == "response.output_item.done"]
    assert response.status == "completed" and done == stream[-1]["response"]["output"]
    return response, done


@pytest.mark.parametrize(
    ("choice", "expected", "answer"),
    [
        ({"type": "function", "name": "run"}, {"name": "run"}, {"type": "function_call_output"}),
        ({"type": "function", "name": "tell"}, {"namespace": "team"}, {"type": "function_call_output"}),
        (
            {"type": "custom", "name": "patch"},
            {"type": "custom_tool_call"},
            {"type": "custom_tool_call_output"},
        ),
        (
            {"type": "allowed_tools", "mode": "required", "tools": [{"type": "tool_search"}]},
            {"type": "tool_search_call", "execution": "client"},
            FOUND | {"tools": []},
        ),
    ],
)
def test_codex_gets_each_kind_of_call_and_its_replay_is_found_cached(
    pool, steering, choice, expected, answer
):
    first, (thought, call) = ask_as_codex(pool, codex(tool_choice=choice, **steering))
    assert thought["content"][0]["text"] and expected.items() <= call.items()
    assert any("no tool of type 'web_search'" in warning for warning in first.warnings)
    answer = answer | {"call_id": call["call_id"], "output": "Fine."}
    second, _ = ask_as_codex(pool, codex(thought, call, answer, **steering))
    assert second.usage.input_tokens_details.cached_tokens >= first.usage.input_tokens // 32 * 32


def test_codex_learns_that_the_context_is_full(pool):
    long = "x" * CONTEXT
    reply = http.post(f"{pool.gateway.url}/v1/responses", json=codex(item("user", long)))
    assert (reply.status_code, reply.json()["error"]["code"]) == (400, "context_length_exceeded")


def test_a_picture_is_refused_in_a_way_that_lets_the_session_go_on(pool, steering):
    def written(millisecond, message):
        return message | {"id": f"msg_01a2cb6f-{millisecond:04}-7000-8000-000000000000"}

    def in_turn(began, *history):
        turn_id = f"01a2cb6f-{began:04}-7000-8000-000000000000"
        return codex(*history, client_metadata={"turn_id": turn_id}, **steering)

    picture, words = written(20, item("user", PHOTO)), written(40, item("user", "Then not."))
    for request in (
        codex(picture),
        codex(picture, item("developer", "Be brief.")),
        codex(picture, words, client_metadata=None),
        in_turn(10, picture, words),
    ):
        reply = http.post(f"{pool.gateway.url}/v1/responses", json=request)
        assert (reply.status_code, reply.json()["error"]["param"]) == (400, "input[4].content")
    for request in (in_turn(30, picture, words), codex(picture, words, **steering)):
        response, _ = ask_as_codex(pool, request)
        assert any("not text are left out" in warning for warning in response.warnings)


HUGE = 2**53 - 1
OPEN = {"$schema": "https://json-schema.org/draft/2020-12/schema"} | fields(
    ["path", "first"],
    path={"type": "string", "maxLength": 500_000},
    first={"type": "integer", "exclusiveMinimum": 0, "maximum": HUGE},
    shift={"type": "integer", "minimum": -HUGE, "maximum": HUGE},
    whole={"type": "boolean", "default": False},
    ticket={"type": "string", "pattern": "^t_[a-z0-9-]{4,}$"},
    link={"type": "string", "format": "uri"},
    labels={"type": "object", "propertyNames": TEXT, "additionalProperties": TEXT},
    anything={},
)


def turn(role, *blocks):
    content = [{"type": "text", "text": block} if isinstance(block, str) else block for block in blocks]
    return {"role": role, "content": content}


def use(name, **arguments):
    return {"type": "tool_use", "id": f"toolu_{name}", "name": name, "input": arguments}


def result(name, content, **more):
    return {"type": "tool_result", "tool_use_id": f"toolu_{name}", "content": content, **more}


IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
PDF = {"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": "AAAA"}}


def claude(*history, billing="a1", **changes):
    system = turn("system", f"x-anthropic-billing-header: build={billing};", "Mend code.")["content"]
    system[-1]["cache_control"] = {"type": "ephemeral"}
    return {
        "model": "tiny",
        "stream": True,
        "system": system,
        "messages": [turn("user", "No network.", "Fix the build."), turn("system", "In /src."), *history],
        "tools": [
            {"name": "Open", "description": "Shows a file.", "input_schema": OPEN},
            {"name": "Find", "input_schema": QUERY},
            {"name": "Later", "description": "Held back.", "input_schema": QUERY, "defer_loading": True},
        ],
        "max_tokens": 32_000,
        "metadata": {"user_id": '{"session": "1"}'},
        "thinking": {"type": "adaptive", "display": "omitted"},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        "output_config": {"effort": "high"},
    } | changes


def from_claude(request):
    return parse_message_body(request).to_request([])


def test_every_family_shows_a_session_of_claude_code(prompt_of):
    found = result("Find", [{"type": "tool_reference", "tool_name": "Later"}])
    history = [
        turn("assistant", use("Open", path="plan.png"), use("Find", q="later"), use("Gone")),
        turn("user", result("Gone", "No such tool.", is_error=True), found, result("Open", [IMAGE]), PDF),
        {"role": "system", "content": "A file has changed."},
    ]
    prompt = prompt_of(from_claude(claude(*history)))
    results = "[image left out", "Later can now be called", "Error: No such tool.", "[document left out"
    assert in_order(prompt, "No network.\nFix the build.", "In /src.", "plan.png", *results, "has changed.")
    assert "Mend code." in prompt and "Held back." in prompt and "billing" not in prompt


def test_claude_code_loads_adds_and_removes_tools_in_its_history():
    def change(kind, **tool):
        return turn("system", {"type": kind, "tool": tool})

    assert names(from_claude(claude())) == ["Open", "Find"]
    changes = [
        change("tool_addition", name="Later"),
        change("tool_removal", name="Open"),
        change("tool_addition", definition={"name": "New", "input_schema": QUERY}),
    ]
    assert names(from_claude(claude(*changes))) == ["Find", "Later", "New"]
    reference = [{"type": "tool_reference", "tool_name": "Open"}]
    found_again = turn("assistant", use("Find")), turn("user", result("Find", reference))
    assert names(from_claude(claude(*changes, *found_again))) == ["Find", "Later", "New"]
    added_again = change("tool_addition", name="Open")
    assert names(from_claude(claude(*changes, added_again))) == ["Open", "Find", "Later", "New"]
    hosted = [*claude()["tools"], {"type": "tool_search_tool_regex_20251119", "name": "search"}]
    assert names(from_claude(claude(tools=hosted))) == ["Open", "Find", "Later"]


def test_a_passing_system_message_goes_with_the_users_next():
    passing = turn("system", "Hurry.") | {"clear_at": "next_user_message"}
    assert "Hurry." in str(from_claude(claude(passing)).messages)
    assert "Hurry." not in str(
        from_claude(claude(passing, turn("assistant", "So."), turn("user", "On."))).messages
    )


def post_as_claude(pool, request, path="messages"):
    headers = {"anthropic-version": "2023-06-01", "anthropic-beta": "one-2026-01-01,another-2026-02-02"}
    return http.post(f"{pool.gateway.url}/v1/{path}?beta=true", json=request, headers=headers)


@pytest.mark.parametrize("display", ["omitted", "summarized"])
def test_claude_code_gets_thinking_and_a_call_and_can_send_both_back(pool, steering, display):
    client = anthropic_client(pool.gateway.url)
    changes = {"thinking": {"type": "adaptive", "display": display}, **steering}
    request = claude(tool_choice={"type": "tool", "name": "Open"}, **changes)
    named = {key: request.pop(key) for key in ("model", "messages", "max_tokens")}
    with client.beta.messages.stream(**named, betas=["one-2026-01-01"], extra_body=request) as stream:
        valid_events(stream.response.read().decode())
        first = stream.get_final_message()
    thought, call = first.content
    assert bool(thought.thinking) == (display != "omitted") and first.stop_reason == "tool_use"
    jsonschema.validate(call.input, OPEN)

    said = turn("assistant", *(block.to_dict() for block in first.content))
    answer = turn("user", result("Open", "Fine.") | {"tool_use_id": call.id})
    later = claude(said, answer, billing="b2", **changes)
    assert from_claude(later).messages[-2].reasoning
    usage = valid_events(post_as_claude(pool, later).text)[-2].usage
    assert (
        usage.cache_read_input_tokens
        >= (first.usage.input_tokens + first.usage.cache_read_input_tokens) // 32 * 32
    )
    counted = post_as_claude(pool, later, "messages/count_tokens").json()
    assert counted == {"input_tokens": usage.input_tokens + usage.cache_read_input_tokens}


def test_a_full_context_is_told_in_the_words_that_make_claude_code_compact(pool):
    reply = post_as_claude(pool, claude(turn("user", "x" * CONTEXT)))
    assert reply.status_code == 400
    assert re.fullmatch(
        rf"prompt is too long: \d+ tokens > {CONTEXT - 1} maximum", reply.json()["error"]["message"]
    )


def test_an_attachment_is_refused_in_the_words_that_make_claude_code_go_on(pool):
    for block in (IMAGE, PDF):
        error = post_as_claude(pool, claude(turn("user", "See.", block))).json()["error"]
        assert error["message"] == f"messages.2.content.1.{block['type']}: this model reads only text"


@pytest.mark.parametrize("block", [IMAGE, PDF])
def test_another_clients_attachment_beside_a_result_is_refused(pool, block):
    history = turn("assistant", use("Find")), turn("user", result("Find", "None."), block, "Sum this up.")
    reply = post_as_claude(pool, claude(*history, system="Be brief."))
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, "messages[3].content[1]")


@pytest.mark.parametrize(
    ("keep", "kept"), [("all", "abc"), (None, "bc"), ({"value": 2}, "abc"), ({"value": 0}, "")]
)
def test_an_edit_clears_the_thinking_of_older_turns(keep, kept):
    a, b, c = ({"type": "thinking", "thinking": text} for text in "abc")
    history = [
        *(turn("assistant", a, "So."), turn("user", "On.")),
        *(turn("assistant", b, use("Find")), turn("user", result("Find", "This."))),
        *(turn("assistant", c, "Done."), turn("user", "Good.")),
    ]
    edits = {"edits": [{"type": "clear_thinking_20251015", "keep": keep}]}
    messages = from_claude(claude(*history, context_management=edits)).messages
    assert "".join(message.reasoning for message in messages) == kept


def test_a_tool_that_is_defined_again_for_code_alone_is_withdrawn():
    again = {"name": "Open", "input_schema": QUERY, "allowed_callers": ["code_execution_20250825"]}
    change = turn("system", {"type": "tool_addition", "tool": {"definition": again}})
    assert names(from_claude(claude(change))) == ["Find"]
