"""A gateway with real tool workers, and a scripted worker through which a test writes the model's turns."""

import asyncio
import json
from contextlib import asynccontextmanager

from gateway.harness import gateway_inside
from gateway.scripted_worker import ScriptedWorker
from support.processes import SMOL, offered
from support.responses import served
from tercet_core.models.files import fetch_model
from tercet_core.settings.process import StaticWorkers
from tercet_gateway.text.tokenizer import ModelTokenizer

START, END = 1, 2
VOCABULARY = ModelTokenizer(fetch_model(SMOL, weights=False) / "tokenizer.json")
WIKI = served("wiki", "echo", "fail", "sleep", "long")


class Scene:
    def __init__(self, gateway, decode):
        self.gateway, self.decode = gateway, decode

    def ask(self, **fields):
        body = {"model": "smol", "input": "Go.", "tools": [WIKI], **fields}
        return asyncio.create_task(self.gateway.http.post("/v1/responses", json=body))

    async def write(self, text, finish="FINISH_STOP"):
        """Token by letter, as no tokenizer would. Returns the turn's Start, and those tokens."""
        start = await self.decode.next_start()
        tokens = [token for letter in text for token in VOCABULARY.encode_chat(letter)]
        self.decode.send(start, tokens=[*tokens, END] if finish == "FINISH_STOP" else tokens, finish=finish)
        return start, tokens

    async def prompt_of_answer(self):
        """Ends the response with a message, and returns the prompt of that turn."""
        start, _ = await self.write("Done.")
        return b"".join(map(VOCABULARY.piece, start.prompt)).decode()

    async def finish(self, asking):
        """Returns the response, and the results as the model saw them."""
        text = await self.prompt_of_answer()
        return (await asking).raise_for_status().json(), text.rpartition("</tool_call>")[2]


@asynccontextmanager
async def scene(*tool_workers, context=2048, drain_seconds=30, **limits):
    async with ScriptedWorker(max_tokens=context) as decode:
        decode.info.models[0].grammars = True
        workers = StaticWorkers(decode=[decode.address], tools=[it.address for it in tool_workers])
        tools = offered(tool_workers, **limits)
        async with gateway_inside(workers, tools=tools, drain_seconds=drain_seconds) as gateway:
            await gateway.ready()
            yield Scene(gateway, decode)


def calls(*pairs):
    return f"<tool_call>{json.dumps([{'name': name, 'arguments': it} for name, it in pairs])}</tool_call>"


def states(response):
    return [(item["type"], item["status"]) for item in response["output"][1:]]
