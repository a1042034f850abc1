"""The loop on the real model, with real tool workers and MCP servers. The last test ends a decode worker."""

import signal
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import agents
import openai
import pytest

from gateway.harness import http, wait_idle
from support.processes import gateway, running, wait_until, worker
from support.responses import KEEPS_CALLING, kinds, outline, served, streamed, whole
from support.tools import McpServer, tool_worker, wait_for_servers
from tercet_core.settings.process import McpValue

PYTHON = {"type": "code_interpreter", "container": {"type": "auto"}}
PICTURE = served("wiki", "picture")


@pytest.fixture(scope="module")
def pool():
    with (
        McpServer("wiki") as wiki,
        McpServer("files", stdio=True, env={"FILL": McpValue(text="word " * 600)}) as files,
    ):
        prefill, decode, tools = (
            worker("prefill"),
            [worker("decode"), worker("decode")],
            tool_worker(wiki, files),
        )
        front = gateway([prefill], decode, tool_workers=[tools])
        with running(prefill, *decode, tools, front):
            wait_for_servers(tools, ["wiki", "files"])
            yield SimpleNamespace(front=front, prefill=prefill, decode=decode, wiki=wiki)


def computed(*workers):
    return sum(it.metric("tercet_worker_tokens_total", kind="computed") for it in workers)


def test_python_runs_in_a_request_that_all_three_pools_serve(pool):
    once = KEEPS_CALLING | {"extra_body": {}, "tool_choice": "required", "max_tool_calls": 1}
    fields = {"input": "Run this code: print(6*7)", "tools": [PYTHON], **once}
    response = streamed(pool.front, **fields, include=["code_interpreter_call.outputs"])
    assert (response.status, kinds(response)) == ("completed", ["code_interpreter_call", "message"])
    call = response.output[0]
    assert "6*7" in call.code.replace(" ", "") and call.outputs[0].logs.strip() == "42"
    assert response.timings["transferred_tokens"] > 0
    plain = whole(pool.front, **fields).output[0]
    assert plain.outputs is None
    later = [whole(pool.front, input=[it], max_output_tokens=1).usage.input_tokens for it in (call, plain)]
    assert later[0] == later[1], "sent back, either item gives the model the output"


def test_each_step_goes_on_from_the_kv_of_the_last(pool):
    fields = {"input": "Show me pictures.", "tools": [PICTURE], "max_tool_calls": 3, **KEEPS_CALLING}
    before, calls = computed(pool.prefill, *pool.decode), len(pool.wiki.calls())
    response = whole(pool.front, **fields)
    assert kinds(response) == ["mcp_list_tools", *["mcp_call"] * 3, "message"]
    assert [tool.name for tool in response.output[0].tools] == ["picture"]
    assert len(pool.wiki.calls()) == calls + 3 and all("image" in it.output for it in response.output[1:4])
    usage = response.usage
    assert usage.input_tokens_details.cached_tokens > 0.6 * usage.input_tokens
    wait_idle(*pool.decode)
    fresh = usage.total_tokens - usage.input_tokens_details.cached_tokens
    assert computed(pool.prefill, *pool.decode) - before <= fresh
    assert pool.front.metric("tercet_agent_earlier_tokens_total", kind="recomputed") <= 5 * 32
    assert outline(streamed(pool.front, **fields)) == outline(response)


def test_its_output_can_be_sent_back_as_history(pool):
    asked = [{"role": "user", "content": "Show me pictures."}]
    first = whole(pool.front, input=asked, tools=[PICTURE], max_tool_calls=1, **KEEPS_CALLING)
    history = [*asked, *first.output, {"role": "user", "content": "Thanks."}]
    later = whole(pool.front, input=history, tools=[PICTURE], max_tool_calls=0, **KEEPS_CALLING)
    assert kinds(later) == ["mcp_list_tools", "message"]
    assert later.usage.input_tokens_details.cached_tokens > later.usage.input_tokens - 64


@pytest.mark.parametrize("ask", [whole, streamed])
def test_an_mcp_call_waits_for_approval_unless_the_request_says_otherwise(pool, ask):
    tool = {"type": "mcp", "server_label": "wiki", "allowed_tools": ["picture"]}
    fields = {"tools": [tool], "tool_choice": "required", "parallel_tool_calls": False}
    history, calls = [{"role": "user", "content": "Show me one."}], len(pool.wiki.calls())
    first = ask(pool.front, input=history, **fields)
    assert (first.status, kinds(first)) == ("completed", ["mcp_list_tools", "mcp_approval_request"])
    assert len(pool.wiki.calls()) == calls
    request = first.output[1]
    history += [
        *first.output,
        {"type": "mcp_approval_response", "approval_request_id": request.id, "approve": True},
    ]
    second = ask(pool.front, input=history, **fields, max_tool_calls=1, max_output_tokens=4)
    assert kinds(second) == ["mcp_list_tools", "mcp_call", "message"] and len(pool.wiki.calls()) == calls + 1
    assert second.output[1].approval_request_id == request.id and "image" in second.output[1].output


@pytest.mark.parametrize(("stream", "approve"), [(False, True), (True, True), (False, False)])
async def test_the_agents_sdk_answers_a_request_for_approval(pool, stream, approve):
    asked, calls = [], len(pool.wiki.calls())

    def decide(request):
        asked.append(request.data.name)
        agent.model_settings = replace(settings, tool_choice="none")
        return {"approve": approve}

    tool = agents.HostedMCPTool(
        served("wiki", "picture", require_approval="always"), on_approval_request=decide
    )
    settings = agents.ModelSettings(temperature=0, parallel_tool_calls=False, tool_choice="required")
    transport = openai.DefaultAsyncHttpxClient(trust_env=False)
    async with openai.AsyncOpenAI(
        base_url=f"{pool.front.url}/v1", api_key="x", http_client=transport
    ) as client:
        model = agents.OpenAIResponsesModel("smol", client)
        agent = agents.Agent("guide", model=model, tools=[tool], model_settings=settings, output_type=bool)
        config = agents.RunConfig(tracing_disabled=True)
        if stream:
            result = agents.Runner.run_streamed(agent, "Show me one.", run_config=config)
            assert [event async for event in result.stream_events()]
        else:
            result = await agents.Runner.run(agent, "Show me one.", run_config=config)
    whole(pool.front, input=result.to_input_list(), tools=[tool.tool_config], max_output_tokens=1)
    assert asked == ["picture"] and len(pool.wiki.calls()) == calls + approve
    assert isinstance(result.final_output, bool)


def test_a_long_result_goes_through_prefill_which_reads_nothing_else(pool):
    before = [computed(pool.prefill), computed(*pool.decode)]
    tools = [served("files", "environment")]
    response = whole(pool.front, input="Read it.", tools=tools, max_tool_calls=1, **KEEPS_CALLING)
    assert response.output[1].output.count("word") == 600
    usage = response.usage
    assert 600 < computed(pool.prefill) - before[0] < usage.input_tokens - 100
    assert computed(*pool.decode) - before[1] < 200


@pytest.mark.parametrize(
    ("tool", "param"),
    [
        (PICTURE | {"server_url": "http://127.0.0.1:1/mcp"}, "server_url"),
        (PICTURE | {"server_label": ""}, "server_label"),
        (PICTURE | {"headers": {"a": "b"}}, "headers"),
        (PICTURE | {"require_approval": "sometimes"}, "require_approval"),
        (PICTURE | {"connector_id": "connector_gmail"}, "connector_id"),
        (PICTURE | {"allowed_tools": {"tool_name": "echo"}}, "allowed_tools.tool_name"),
        (PYTHON | {"container": "cntr_1"}, "container"),
        (PYTHON | {"container": {"memory_limit": "4g"}}, "container.memory_limit"),
        (PYTHON | {"container": {"network_policy": {"type": "allowlist"}}}, "container.network_policy"),
    ],
)
def test_no_client_chooses_where_or_how_a_tool_runs(pool, tool, param):
    reply = http.post(
        f"{pool.front.url}/v1/responses", json={"model": "smol", "input": "Hi", "tools": [tool]}
    )
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, f"tools[0].{param}")


@pytest.mark.parametrize("headers", [{"Origin": "https://page.example"}, {"Host": "rebound.example"}])
def test_without_keys_no_web_page_runs_tools(pool, headers):
    body = {"model": "smol", "input": "Hi", "max_output_tokens": 1, "tools": [PYTHON]}
    assert http.post(f"{pool.front.url}/v1/responses", json=body, headers=headers).status_code == 403


def test_a_listed_url_may_have_any_label(pool):
    tool = PICTURE | {"server_label": "mine", "server_url": pool.wiki.url}
    response = whole(pool.front, input="Hi", tools=[tool], max_tool_calls=1, **KEEPS_CALLING)
    assert (response.output[1].server_label, response.output[1].status) == ("mine", "completed")


def test_a_decode_worker_that_dies_during_a_call_changes_nothing(pool):
    fields = {"input": "Show me two.", "tools": [PICTURE], "max_tool_calls": 2, **KEEPS_CALLING}
    before, calls = [computed(it) for it in pool.decode], len(pool.wiki.calls())
    pool.wiki.popen.send_signal(signal.SIGSTOP)
    with ThreadPoolExecutor() as threads:
        try:
            asking = threads.submit(streamed, pool.front, **fields)
            wait_until(lambda: pool.front.metric("tercet_agent_waiting"), "the call")
            wait_idle(*pool.decode)
            (holder,) = [it for it, count in zip(pool.decode, before, strict=True) if computed(it) > count]
            holder.kill()
        finally:
            pool.wiki.popen.send_signal(signal.SIGCONT)
    assert asking.result().status == "completed" and len(pool.wiki.calls()) == calls + 2
    assert outline(asking.result()) == outline(whole(pool.front, **fields))
