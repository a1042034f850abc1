"""Agents that each read eight pages through a tool, with room in memory for a quarter of their contexts."""

import asyncio
import itertools
import json
import random
import sys
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import httpx
import mcp
import uvloop

from compare import servers
from compare.measurement import TERCET, Measurement, Target, against_best
from compare.probes import metrics_url, totals
from compare.rounds import interleave
from compare.run import BenchRun, RowError
from tercet_core.models.sizing import MIB
from tercet_gateway.text.conversation import ChatMessage, ToolCall
from tercet_gateway.text.prompt.instructions import with_tools_as_text
from tercet_gateway.text.tokenizer import ModelTokenizer

AGENTS, STEPS = 16, 8
TASK_WORDS, PAGE_WORDS, TOOL_SECONDS = 400, 110, 0.25
_HOT_TOKENS, _WARM_TOKENS = 8192, 32_768
_WORDS = "the a of to and in river city market year people water road night number house light field".split()  # noqa: SIM905
_ANSWER = {"type": "integer", "minimum": 1, "maximum": 9}
_CALL_GRAMMAR = r"""root ::= "<tool_call>[{\"name\": \"read_page\", \"arguments\": {\"page\": " [1-9] [0-9] [0-9] "}}]</tool_call>" """  # noqa: E501
_LLAMA = "-fa on --cpu-strict 1 -C {mask}"
_CLIENT = "Tercet, looped by the client"
_ROOMY = "with room for all"

Json = dict[str, Any]


def words(chance: random.Random, count: int) -> str:
    return " ".join(chance.choices(_WORDS, k=count))


@dataclass
class _AgentJob:
    """The connections that the agents of one job share."""

    http: httpx.AsyncClient
    pages: mcp.Client
    tools: list[Json]

    async def post(self, path: str, **body: object) -> Any:
        reply = await self.http.post(path, json={"model": servers.MODEL, "temperature": 0, **body})
        if reply.status_code != 200:
            raise RowError(f"{self.http.base_url} answered {reply.status_code}: {reply.text[:300]}")
        return reply.json()

    async def step(self, messages: list[ChatMessage], arguments: str) -> None:
        result = await self.pages.call_tool("read_page", json.loads(arguments))
        call = ToolCall.from_json(f"call_{len(messages)}", "read_page", arguments)
        messages.append(ChatMessage("assistant", tool_calls=(call,)))
        messages.append(ChatMessage("tool", (result.content[0].model_dump()["text"],), call_id=call.id))


Agent = Callable[[_AgentJob, str], Awaitable[None]]


def measure(run: BenchRun) -> Iterator[Measurement]:
    token_bytes = run.size.kv_bytes_per_token
    hot, warm = _HOT_TOKENS * token_bytes, _WARM_TOKENS * token_bytes
    with ExitStack() as stack:
        port = servers.free_port()
        command = [sys.executable, "-m", "compare.page_server", port]
        scripts = {"PYTHONPATH": str(Path(__file__).parent.parent)}
        url = stack.enter_context(servers.serving(run, "pages", command, port, env=scripts)).url + "/mcp"
        decode = {"threads": 2, "kvCache": {"hot": {"size": str(hot)}, "warm": {"size": str(warm)}}}
        tools = {"mcpServers": [{"name": "pages", "url": url}]}
        pool = stack.enter_context(
            servers.tercet(run, {**servers.TOGETHER, "decode": decode, "tools": tools})
        )
        job = partial(_seconds, url, 2 if run.quick else AGENTS, itertools.count())
        opener = ModelTokenizer(run.folder / "tokenizer.json").token_id("<")
        sides = {
            TERCET: partial(job, pool, partial(_in_the_pool, opener)),
            _CLIENT: partial(job, pool, _from_a_client),
        }
        if run.has_llama():
            flags = _LLAMA.format(mask=hex(sum(1 << core for core in run.cores)))
            tight = f"-np 4 -c {_HOT_TOKENS} --cache-ram {warm // MIB} {flags}"
            llama = stack.enter_context(servers.llama_server(run, tight))
            roomy = stack.enter_context(servers.llama_server(run, f"-np {AGENTS} -c {_WARM_TOKENS} {flags}"))
            sides |= {llama.name: partial(job, llama, _on_llama), _ROOMY: partial(job, roomy, _on_llama)}
        seconds = interleave(sides, run.rounds(2), warm_up=False)
        counts = [totals(metrics_url(pool, "gateway"), kind=kind) for kind in ("reused", "recomputed")]
    reused, recomputed = (count["tercet_agent_earlier_tokens_total"] for count in counts)
    share = Measurement(
        "Agents: earlier tokens not computed again", "%", 100 * reused / (reused + recomputed)
    )
    yield replace(share, target=Target(95, "value"), details={"reused": reused, "recomputed": recomputed})
    for name in [*seconds][1:]:
        pair = {TERCET: seconds[TERCET], f"llama.cpp {name}" if name == _ROOMY else name: seconds[name]}
        target = None if name in (_CLIENT, _ROOMY) else Target(2)
        yield against_best("Agents: job time", "s", pair, target, lower_is_better=True)


def _seconds(pages_url: str, agents: int, jobs: Iterator[int], server: servers.Server, agent: Agent) -> float:
    async def work() -> float:
        chance = random.Random(next(jobs))  # No job finds another's tasks in a cache.
        async with (
            httpx.AsyncClient(base_url=server.url, trust_env=False, timeout=900) as http,
            mcp.Client(pages_url) as pages,
        ):
            (tool,) = (await pages.list_tools()).tools
            function = {"name": tool.name, "description": tool.description, "parameters": tool.input_schema}
            job = _AgentJob(http, pages, [{"type": "function", "function": function}])
            began = time.monotonic()
            await asyncio.gather(*(agent(job, words(chance, TASK_WORDS)) for _ in range(agents)))
            return time.monotonic() - began

    return uvloop.run(work())


async def _in_the_pool(opener: int | None, job: _AgentJob, task: str) -> None:
    """The bias makes the model choose a call over an answer, and can apply nowhere else."""
    response = await job.post(
        "/v1/responses",
        input=task,
        tools=[{"type": "mcp", "server_label": "pages", "require_approval": "never"}],
        parallel_tool_calls=False,
        max_tool_calls=STEPS,
        text={"format": {"type": "json_schema", "schema": _ANSWER}},
        logit_bias={str(opener): 100},
    )
    steps = [item["status"] for item in response["output"] if item["type"] == "mcp_call"]
    if response["status"] != "completed" or steps != ["completed"] * STEPS:
        raise RowError(f"an agent ended {response['status']}, with the steps {steps}")


async def _from_a_client(job: _AgentJob, task: str) -> None:
    messages = [ChatMessage("user", (task,))]

    async def ask(**fields: object) -> Any:
        sent = [*map(_as_sent, messages)]
        reply = await job.post("/v1/chat/completions", messages=sent, tools=job.tools, **fields)
        return reply["choices"][0]["message"]

    for _ in range(STEPS):
        (call,) = (await ask(tool_choice="required", parallel_tool_calls=False))["tool_calls"]
        await job.step(messages, call["function"]["arguments"])
    await ask(tool_choice="none", response_format={"type": "json_schema", "json_schema": {"schema": _ANSWER}})


async def _on_llama(job: _AgentJob, task: str) -> None:
    """It gets the text that Tercet's gateway would write, and a grammar for the same calls."""
    messages = [ChatMessage("user", (task,))]

    async def ask(grammar: str) -> str:
        plain = [*map(_as_sent, with_tools_as_text(messages, job.tools))]
        reply = await job.post("/v1/chat/completions", messages=plain, grammar=grammar)
        return str(reply["choices"][0]["message"]["content"])

    for _ in range(STEPS):
        (call,) = json.loads(
            (await ask(_CALL_GRAMMAR)).removeprefix("<tool_call>").removesuffix("</tool_call>")
        )
        await job.step(messages, json.dumps(call["arguments"]))
    await ask("root ::= [1-9]")


def _as_sent(message: ChatMessage) -> Json:
    calls = [
        {
            "id": it.id,
            "type": "function",
            "function": {"name": it.name, "arguments": json.dumps(it.arguments)},
        }
        for it in message.tool_calls
    ]
    more = {"tool_calls": calls, "tool_call_id": message.call_id}
    return {"role": message.role, "content": message.text} | {key: it for key, it in more.items() if it}
