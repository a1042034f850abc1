"""Function calling, schemas and the tool loop on vLLM."""

import json

import jsonschema
import pytest
from tests_vllm.pool import freed
from tests_vllm.servers import KEY

from gateway.harness import gateway_inside
from support.processes import offered
from support.responses import KEEPS_CALLING, served
from support.tools import McpServer, running_tools
from tercet_core.settings.process import CredentialSettings, StaticWorkers

WEATHER = {
    "type": "object",
    "properties": {"city": {"type": "string", "maxLength": 12}, "unit": {"enum": ["celsius", "kelvin"]}},
    "required": ["city", "unit"],
}
CALL = {
    "tools": [{"type": "function", "function": {"name": "weather", "parameters": WEATHER}}],
    "tool_choice": "required",
    "parallel_tool_calls": False,
}


async def chat(gateway, **fields):
    messages = [{"role": "user", "content": "What is the weather in Paris?"}]
    body = {"model": "smol", "messages": messages, "temperature": 0, "max_tokens": 80, **fields}
    reply = await gateway.http.post("/v1/chat/completions", json=body)
    assert reply.status_code == 200, reply.text
    return reply.json()


def arguments(choice):
    (call,) = choice["message"]["tool_calls"]
    assert (choice["finish_reason"], call["function"]["name"]) == ("tool_calls", "weather")
    return json.loads(call["function"]["arguments"])


async def test_calls_and_answers_fit_their_schemas_after_a_handoff(gateway):
    reply = await chat(gateway, **CALL, temperature=1.2, n=2, seed=3)
    assert reply["timings"]["transferred_tokens"] > 0
    for choice in reply["choices"]:
        jsonschema.validate(arguments(choice), WEATHER)
    reply = await chat(gateway, response_format={"type": "json_schema", "json_schema": {"schema": WEATHER}})
    jsonschema.validate(json.loads(reply["choices"][0]["message"]["content"]), WEATHER)


async def test_a_model_that_may_call_can_also_answer_and_end(gateway):
    (choice,) = (await chat(gateway, **CALL | {"tool_choice": "auto"}, logit_bias={"2": 100}))["choices"]
    assert (choice["finish_reason"], choice["message"].get("tool_calls")) == ("stop", None)


@pytest.mark.parametrize("cut", [5, 22])
async def test_a_call_whose_stream_breaks_still_fits(watched, to_decode, prefill, decode, cut):
    to_decode.cut_after = cut
    reply = await chat(watched, **CALL)
    assert reply["timings"]["migrations"] == 1
    jsonschema.validate(arguments(reply["choices"][0]), WEATHER)
    await freed(prefill, decode)


async def test_the_pool_runs_the_loop_on_cached_turns(prefill, decode):
    body = {"model": "smol", "input": "Show me.", "tools": [served("wiki", "picture")], "max_tool_calls": 2}
    body |= {key: KEEPS_CALLING[key] for key in ("text", "parallel_tool_calls")} | KEEPS_CALLING["extra_body"]
    with McpServer("wiki") as wiki, running_tools(wiki) as tools:
        workers = StaticWorkers(prefill=[prefill.address], decode=[decode.address], tools=[tools.address])
        async with gateway_inside(
            workers, engine="vllm", tools=offered([tools]), trust=CredentialSettings(secret=KEY)
        ) as gateway:
            await gateway.ready()
            response = (await gateway.http.post("/v1/responses", json=body, timeout=300)).json()
        assert len(wiki.calls("picture")) == 2, response
    assert [item["type"] for item in response["output"][1:]] == ["mcp_call", "mcp_call", "message"]
    assert response["status"] == "completed" and response["usage"]["input_tokens_details"]["cached_tokens"]
    await freed(prefill, decode)
