"""`/v1/responses` with the client's own tools, on the real model and through the official clients."""

import json
import re
from typing import Literal

import agents
import openai
import pydantic
import pytest

from gateway.harness import client_of, http
from support.processes import running_pool
from support.responses import kinds, outline, streamed, whole

ASK = "What is the capital of France? Answer in one sentence."
USER = {"role": "user", "content": ASK}
CITIES = {"type": "object", "properties": {"city": {"enum": ["Paris", "Rome"]}}, "required": ["city"]}
WEATHER = {"type": "function", "name": "weather", "parameters": CITIES, "strict": False}
CALLS = {"input": "Is it sunny in Paris?", "tools": [WEATHER], "parallel_tool_calls": False}


@pytest.fixture(scope="module")
def gateway():
    with running_pool(prefill=0) as running:
        yield running.gateway


def test_an_answer_is_that_of_chat_completions_streamed_or_not(gateway):
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": ASK}]
    chat = client_of(gateway).chat.completions.create(model="smol", messages=messages, temperature=0)
    for ask in (whole, streamed):
        response = ask(gateway, instructions="Be brief.", input=ASK, metadata={"job": "7"})
        assert (response.status, kinds(response)) == ("completed", ["message"])
        assert response.output_text == chat.choices[0].message.content and response.metadata == {"job": "7"}
        assert (response.usage.input_tokens, response.usage.output_tokens) == (
            chat.usage.prompt_tokens,
            chat.usage.completion_tokens,
        )
        assert response.timings["ttft_ms"] > 0


@pytest.mark.parametrize("ask", [whole, streamed])
def test_the_token_limit_leaves_it_incomplete(gateway, ask):
    response = ask(gateway, input=ASK, max_output_tokens=3, top_logprobs=2)
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert [len(it.top_logprobs) for it in response.output[0].content[0].logprobs] == [2] * 3
    needed = ask(gateway, **CALLS, tool_choice="required").usage.output_tokens
    cut = ask(gateway, **CALLS, tool_choice="required", max_output_tokens=needed - 9)
    assert [(it.type, it.status) for it in cut.output] == [("function_call", "incomplete")]


def test_a_call_goes_to_the_client_and_its_result_comes_back(gateway):
    first = whole(gateway, **CALLS, tool_choice="required")
    assert outline(streamed(gateway, **CALLS, tool_choice="required")) == outline(first)
    (call,) = first.output
    assert (call.name, call.status) == ("weather", "completed") and json.loads(call.arguments)["city"]
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "Sunny."}
    history = [{"role": "user", "content": CALLS["input"]}, call, result]
    second = whole(gateway, **CALLS | {"input": history}, tool_choice="none", max_output_tokens=5)
    assert kinds(second) == ["message"]
    assert second.usage.input_tokens_details.cached_tokens >= (first.usage.total_tokens - 1) // 32 * 32


def test_the_clients_helper_streams_a_format_into_an_object(gateway):
    class Place(pydantic.BaseModel):
        city: str = pydantic.Field(max_length=20)

    with client_of(gateway).responses.stream(model="smol", input=ASK, text_format=Place) as stream:
        assert isinstance(stream.get_final_response().output_parsed, Place)


@pytest.mark.parametrize("stream", [False, True])
async def test_the_agents_sdk_takes_several_steps(gateway, stream):
    asked = []

    @agents.function_tool
    def weather(city: Literal["Paris", "Rome"]) -> str:
        asked.append(city)
        return "Sunny."

    class Verdict(pydantic.BaseModel):
        sunny: bool

    transport = openai.DefaultAsyncHttpxClient(trust_env=False)
    async with openai.AsyncOpenAI(base_url=f"{gateway.url}/v1", api_key="x", http_client=transport) as client:
        common = {"model": agents.OpenAIResponsesModel("smol", client)}
        settings = {"temperature": 0, "parallel_tool_calls": False, "tool_choice": "required"}
        judge = agents.Agent("judge", output_type=Verdict, **common)
        scout = agents.Agent(
            "scout",
            tools=[weather],
            model_settings=agents.ModelSettings(**settings),
            tool_use_behavior="stop_on_first_tool",
            **common,
        )
        desk = agents.Agent(
            "desk", handoffs=[scout], model_settings=agents.ModelSettings(**settings), **common
        )
        config = agents.RunConfig(tracing_disabled=True)
        history = CALLS["input"]
        for agent in (desk, judge):
            if stream:
                result = agents.Runner.run_streamed(agent, history, run_config=config)
                assert [event async for event in result.stream_events()]
            else:
                result = await agents.Runner.run(agent, history, run_config=config)
            history = result.to_input_list()
    assert len(asked) == 1 and isinstance(result.final_output, Verdict)


def test_a_hint_is_taken_with_a_warning_and_is_not_echoed(gateway):
    plain = {"input": ASK, "tools": [WEATHER], "max_output_tokens": 4}
    hints = {"text": {"verbosity": "low"}, "reasoning": {"summary": "auto"}}
    response = whole(gateway, **plain | hints | {"tools": [WEATHER, {"type": "web_search"}]})
    assert outline(response) == outline(whole(gateway, **plain))
    assert [it.split()[0] for it in response.warnings] == ["tools[1]", "text.verbosity", "reasoning.summary"]
    assert (response.text.verbosity, response.reasoning.summary) == (None, None)


@pytest.mark.parametrize("ask", [whole, streamed])
def test_prewarming_caches_the_prompt_and_writes_nothing(gateway, ask):
    fields = CALLS | {"input": f"{ask.__name__} {ASK}", "tool_choice": "required"}
    warm = ask(gateway, **fields, prompt_cache_options={"prewarm": True})
    assert (warm.status, warm.output, warm.usage.output_tokens) == ("completed", [], 0)
    usage = ask(gateway, **fields, max_output_tokens=1).usage
    assert usage.input_tokens_details.cached_tokens >= (usage.input_tokens - 1) // 32 * 32


@pytest.mark.parametrize(
    ("syntax", "definition"),
    [
        ("regex", r'say "(yes|no)"\n\\[0-9]'),
        ("lark", 'start: "say \\"" ("yes" | "no") "\\"\\n\\\\" DIGIT\n%import common.DIGIT'),
    ],
)
def test_a_custom_tools_input_fits_its_grammar(gateway, syntax, definition):
    grammar = {"type": "grammar", "syntax": syntax, "definition": definition}
    tools = [{"type": "custom", "name": "vote", "format": grammar}]
    response = streamed(gateway, **CALLS | {"tools": tools}, tool_choice="required", max_output_tokens=80)
    assert re.fullmatch(r'say "(yes|no)"\n\\[0-9]', response.output[0].input) and not response.warnings


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id", "send the history"),
        ({"conversation": "conv_1"}, "conversation", "send the history"),
        ({"background": True}, "background", ""),
        ({"input": []}, "input", ""),
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "input[0]", "nothing is stored"),
        ({"input": "word " * 9000}, "input", "maximum context length"),
        ({"tools": [{"type": "mcp", "server_label": "wiki"}]}, "tools[0].server_label", "this pool has none"),
        ({"tools": [WEATHER], "tool_choice": {"type": "function", "name": "x"}}, "tool_choice", "not among"),
        ({"tools": [WEATHER | {"parameters": {"type": "strin"}, "strict": True}]}, "tools[0].parameters", ""),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format.schema", ""),
        ({"tools": [{"type": "code_interpreter"}]}, "tools[0].type", "tools.builtin"),
        ({"tools": [{"type": "web_search"}]}, "tools[0].type", "web_search"),
        ({"tools": [WEATHER, {"type": "file_search"}]}, "tools[1].type", "file_search"),
        ({"input": [USER, {"type": "compaction_trigger"}]}, "input[1]", "compaction_trigger"),
        ({"reasoning": {"effort": "hihg"}}, "reasoning.effort", "'high'"),
        ({"lora_path": "sql"}, "lora_path", ""),
        ({"metadata": {str(key): "" for key in range(17)}}, "metadata", "16"),
        ({"metadata": {"k" * 65: ""}}, "metadata", "64"),
        ({"metadata": {"k": "v" * 513}}, "metadata.k", "512"),
    ],
)
def test_a_mistake_is_named_before_any_stream_begins(gateway, fields, param, words, stream):
    body = {"model": "smol", "input": ASK, "stream": stream, **fields}
    reply = http.post(f"{gateway.url}/v1/responses", json=body)
    assert reply.status_code == 400, reply.text
    assert reply.json()["error"]["param"].startswith(param) and words in reply.json()["error"]["message"]
