"""MCP calls that wait for approval. The tools are real, and a scripted worker writes the model's calls."""

import asyncio
import json
import random
from itertools import count
from types import SimpleNamespace

import httpx2
import openai
import pytest
from openai.types.responses import Response

from gateway.harness import eventually
from support.responses import served
from support.scripted_loops import WIKI, calls, scene, states
from support.tools import McpServer, running_tools
from tercet_gateway.clients.tools.pool import ToolPoolClient
from tercet_gateway.http.responses.preparation import prepare
from tercet_gateway.http.responses.request import parse_response_body
from tercet_gateway.types.tools import ToolInfo, ToolListResult, ToolResult, ToolServerError

USER = {"role": "user", "content": "Go."}
ASKING = {"type": "mcp", "server_label": "wiki", "allowed_tools": ["echo", "fail", "long"]}
_NUMBERS = count()


@pytest.fixture(scope="module")
def wiki():
    with McpServer("wiki") as server:
        yield server


@pytest.fixture(scope="module")
def tools(wiki):
    with running_tools(wiki) as worker:
        yield worker


def request_for(name="echo", **arguments):
    """No two have the same id, or by default the same arguments."""
    number = next(_NUMBERS)
    call = {
        "server_label": "wiki",
        "name": name,
        "arguments": json.dumps(arguments or {"text": f"n{number}"}),
    }
    return {"type": "mcp_approval_request", "id": f"mcpr_{number}", **call}


def answer(request, approve=True, **more):
    return {"type": "mcp_approval_response", "approval_request_id": request["id"], "approve": approve, **more}


def runs(wiki, request):
    return wiki.calls().count(json.loads(request["arguments"]))


def update(**tools):
    return {"type": "configuration_update", "tools": tools}


async def prepared(**fields):
    async def listing(server, tenant):
        hints = {"read": {"readOnlyHint": True}, "write": {"readOnlyHint": False}, "plain": None}
        return ToolListResult([ToolInfo(name, "", {}, hint) for name, hint in hints.items()])

    pool = SimpleNamespace(servers={"wiki": None}, settings=SimpleNamespace(max_calls=64), listing=listing)
    return await prepare(parse_response_body({"model": "smol", "input": "Go.", **fields}), pool, "", [])


@pytest.mark.parametrize(
    ("policy", "asking"),
    [
        (None, "read write plain"),
        ("always", "read write plain"),
        ("never", ""),
        ({}, "read write plain"),
        ({"never": {}}, "read write plain"),
        ({"never": {"tool_names": [], "read_only": None}}, "read write plain"),
        ({"always": {"tool_names": ["write"]}}, "read write plain"),
        ({"never": {"tool_names": ["plain", "other"]}}, "read write"),
        ({"never": {"read_only": True}}, "write plain"),
        ({"never": {"read_only": True, "tool_names": ["write"]}}, "read write plain"),
        ({"never": {"read_only": True}, "always": {"read_only": False}}, "write plain"),
        ({"never": {"tool_names": ["read", "write"]}, "always": {"tool_names": ["write"]}}, "write plain"),
        ({"never": {"tool_names": ["read"]}, "always": {}}, "write plain"),
    ],
)
async def test_only_what_the_request_exempts_runs_without_approval(policy, asking):
    tool_set = (await prepared(tools=[served("wiki", require_approval=policy)])).tool_set
    assert tool_set.needing_approval == set(asking.split())


async def test_a_call_waits_runs_once_when_approved_and_not_when_its_history_comes_again(tools, wiki):
    async with scene(tools) as it:
        asking = it.ask(tools=[ASKING])
        await it.write("I will." + calls(("echo", {"text": "approved once"})))
        first = (await asking).json()
        request = first["output"][-1]
        assert (first["status"], request["type"], runs(wiki, request)) == (
            "completed",
            "mcp_approval_request",
            0,
        )

        history = [USER, *first["output"], answer(request), answer(request)]
        second, seen = await it.finish(it.ask(tools=[ASKING], input=history))
        call = Response.model_validate(second).output[1]
        assert (call.approval_request_id, call.output) == (request["id"], "approved once")
        assert "approved once" in seen and states(second) == [
            ("mcp_call", "completed"),
            ("message", "completed"),
        ]

        served_call, message = second["output"][1:]
        unlinked = served_call | {"approval_request_id": None}
        for later in (second["output"], [served_call, answer(request)], [unlinked], [message]):
            third, _ = await it.finish(it.ask(tools=[ASKING], input=[*history, *later, USER]))
            assert states(third) == [("message", "completed")]
    assert runs(wiki, request) == 1


async def test_a_turn_mixes_calls_that_wait_calls_that_run_and_the_clients(tools, wiki):
    given = [
        ASKING | {"require_approval": {"never": {"read_only": True}}},
        {"type": "function", "name": "mine"},
    ]
    written = [("fail", {"message": word}) for word in ("yes", "no", "unanswered")]
    async with scene(tools) as it:
        asking = it.ask(tools=given)
        await it.write(calls(*written, ("echo", {"text": "at once"}), ("mine", {})))
        output = (await asking).json()["output"]
        _, echoed, mine, yes, no, unanswered = output
        assert (echoed["output"], mine["type"]) == ("at once", "function_call")
        assert [runs(wiki, it) for it in (yes, no, unanswered)] == [0, 0, 0]

        result = {"type": "function_call_output", "call_id": mine["call_id"], "output": "my result"}
        history = [USER, *output, answer(no, False, reason="too rude"), answer(yes), result]
        asking = it.ask(tools=given, input=history)
        prompt = await it.prompt_of_answer()
        response = (await asking).json()
    assert states(response) == [("mcp_call", "failed"), ("message", "completed")] and not response["warnings"]
    assert [runs(wiki, it) for it in (yes, no, unanswered, echoed)] == [1, 0, 0, 1]
    assert all(it in prompt for it in ("denied it: too rude", "has not approved", "my result"))


async def test_a_call_that_is_cut_short_asks_for_nothing(tools):
    async with scene(tools) as it:
        asking = it.ask(tools=[ASKING])
        await it.write(calls(("echo", {"text": "whole"}), ("echo", {"text": "cut"}))[:-18], "FINISH_LENGTH")
        response = (await asking).json()
    assert (response["status"], states(response)) == ("incomplete", [])


async def test_an_approval_runs_no_tool_that_the_request_does_not_allow(tools, wiki):
    server, only_fail = {"type": "mcp", "server_label": "wiki"}, ASKING | {"name": "fail"}
    async with scene(tools) as it:
        for fields, items in [
            ({"tools": []}, []),
            ({"tools": [ASKING | {"allowed_tools": ["fail"]}]}, []),
            ({"tools": [ASKING | {"allowed_callers": ["programmatic"]}]}, []),
            ({"tools": [ASKING | {"defer_loading": True}]}, []),
            ({"tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": [only_fail]}}, []),
            ({"max_tool_calls": 0}, []),
            ({}, [update(remove=[server])]),
            ({}, [update(remove=[server | {"name": "echo"}])]),
            ({}, [update(replace=[])]),
        ]:
            request = request_for()
            history = [USER, request, answer(request), *items]
            asking = it.ask(**{"tools": [ASKING], "input": history} | fields)
            assert "the call did not run" in await it.prompt_of_answer()
            call = (await asking).json()["output"][-2]
            assert (call["approval_request_id"], call["status"]) == (request["id"], "failed")
            assert not runs(wiki, request), (fields, items)


async def test_a_request_that_is_refused_or_only_prewarms_runs_no_approved_call(tools, wiki):
    request = request_for()
    history = [USER, request, answer(request)]
    wrong = {"type": "function", "name": "f", "strict": True, "parameters": {"$ref": "#/nowhere"}}
    async with scene(tools) as it:
        for fields, param in [
            ({"input": [USER, answer(request)]}, "input[1].approval_request_id"),
            ({"input": [*history, answer(request, False)]}, "input[3].approve"),
            ({"input": [*history[:2], answer(request, "yes")]}, "input[2].approve"),
            ({"input": [*history, request | {"name": "fail"}]}, "input[3].id"),
            ({"input": history, "instructions": "word " * 3000}, "input"),
            ({"input": history, "tools": [ASKING, wrong]}, "tools[1].parameters"),
        ]:
            reply = await it.ask(**{"tools": [ASKING]} | fields)
            assert (reply.status_code, reply.json()["error"]["param"]) == (400, param)
        asking = it.ask(tools=[ASKING], input=history, prompt_cache_options={"prewarm": True})
        await it.write("x", "FINISH_LENGTH")
        assert (await asking).json()["output"] == []
    assert not runs(wiki, request)


async def test_the_sdks_own_retry_after_a_timeout_does_not_run_the_call_again(tools, wiki):
    request = request_for("sleep", seconds=66, until="")
    fields = {"model": "smol", "tools": [WIKI], "input": [USER, request, answer(request)]}

    class LosesFirstReply(openai.DefaultAsyncHttpxClient):
        async def send(self, sent, **options):
            sending = asyncio.create_task(super().send(sent, **options))
            if runs(wiki, request):
                return await sending
            await eventually(lambda: runs(wiki, request), "the call")
            sending.cancel()
            raise httpx2.ReadTimeout("lost")

    async with scene(tools) as it:
        url, transport = it.gateway.http.base_url.join("/v1"), LosesFirstReply(trust_env=False)
        async with openai.AsyncOpenAI(base_url=str(url), api_key="x", http_client=transport) as client:
            with pytest.raises(openai.BadRequestError, match="may have run"):
                await client.responses.create(**fields)
    assert runs(wiki, request) == 1


@pytest.mark.parametrize("status", [429, 503])
async def test_an_approval_outlasts_the_sdks_retry_of_a_refused_request(tools, wiki, status):
    request = request_for("echo", text=f"after {status}")
    fields = {"model": "smol", "tools": [WIKI], "input": [USER, request, answer(request)]}

    class RefusedOnce(openai.DefaultAsyncHttpxClient):
        refused = False

        async def send(self, sent, **options):
            if self.refused:
                return await super().send(sent, **options)
            self.refused = True
            return httpx2.Response(status, headers={"Retry-After-Ms": "1"}, request=sent)

    async with scene(tools) as it:
        url, transport = it.gateway.http.base_url.join("/v1"), RefusedOnce(trust_env=False)
        async with openai.AsyncOpenAI(base_url=str(url), api_key="x", http_client=transport) as client:
            with pytest.raises(openai.BadRequestError) as refusal:
                await client.responses.create(**fields)
            assert refusal.value.code == "approval_retried" and not runs(wiki, request)
            asking = asyncio.create_task(client.responses.create(**fields))
            assert f"after {status}" in await it.prompt_of_answer()
            assert (await asking).output[1].status == "completed"
    assert runs(wiki, request) == 1


async def test_an_approved_calls_long_result_is_cut_to_fit_and_a_later_failure_is_no_http_error(tools):
    request = request_for("long", words=3000)
    async with scene(tools, context=1200) as it:
        history = [USER, request, answer(request)]
        response, seen = await it.finish(it.ask(tools=[ASKING], input=history))
        assert "cut to fit" in seen and "without its middle" in response["warnings"][0]
        asking = it.ask(tools=[ASKING], input=history)
        it.decode.send(await it.decode.next_start(), failure={"code": "CODE_INVALID", "message": "no"})
        response = (await asking).raise_for_status().json()
    assert (response["status"], states(response)) == ("failed", [("mcp_call", "completed")])


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (None, {"type": "mcp_tool_execution_error", "content": "no"}),
        (ToolServerError("jsonrpc", -32602), {"type": "mcp_protocol_error", "code": -32602, "message": "no"}),
        (ToolServerError("http", 403), {"type": "http_error", "code": 403, "message": "no"}),
    ],
)
async def test_a_failed_call_says_where_it_failed(tools, monkeypatch, error, expected):
    async def call(*_):
        return ToolResult("no", failed=True, error=error)

    monkeypatch.setattr(ToolPoolClient, "call", call)
    request = request_for()
    async with scene(tools) as it:
        response, _ = await it.finish(it.ask(tools=[ASKING], input=[USER, request, answer(request)]))
    assert Response.model_validate(response).output[1].error.to_dict() == expected


async def test_an_answer_that_stands_before_its_request_counts_once():
    request, tools = request_for("write"), [ASKING | {"allowed_tools": None}]
    history = [USER, answer(request), {"type": "mcp_list_tools"}, request]
    assert [it.request.id for it in (await prepared(tools=tools, input=history)).approved] == [request["id"]]
    replied = [*history, {"role": "assistant", "content": "Done."}, USER]
    assert not (await prepared(tools=tools, input=replied)).approved


@pytest.mark.parametrize("seed", range(20))
async def test_over_any_session_each_approved_call_runs_once_and_no_other(seed):
    """The client answers in any order, late, twice or never, and may lose some of what it got."""
    chance, history, decided, ran = random.Random(seed), [USER], {}, []
    requests = []
    for _ in range(12):
        output = [{"type": "mcp_list_tools"}]
        for request, _, refusal in (
            await prepared(tools=[ASKING | {"allowed_tools": None}], input=history)
        ).approved:
            assert not refusal
            ran.append(request.id)
            link = chance.choice([request.id, None])
            output.append(
                {**request.model_dump(), "type": "mcp_call", "approval_request_id": link, "output": ""}
            )
        history += chance.choice([output, output[1:], [{"role": "assistant", "content": "So."}]])
        assert sorted(ran) == sorted(it for it, approve in decided.items() if approve)
        for _ in range(chance.randint(0, 3)):
            requests.append(request_for("write"))
            history.append(requests[-1])
            for request in chance.sample(requests, chance.randint(0, min(2, len(requests)))):
                history.append(answer(request, decided.setdefault(request["id"], chance.random() < 0.7)))
        history += [USER] * chance.randint(0, 1)
    assert ran
