"""One conversation in the words of each chat API, and a gateway that shows what a worker is asked for it."""

import asyncio
import json
from contextlib import asynccontextmanager
from typing import NamedTuple

from gateway.harness import gateway_inside
from gateway.scripted_worker import ScriptedWorker
from tercet_core.settings.process import ModelSettings, StaticWorkers
from tercet_gateway.text.tokenizer import ModelTokenizer

CHAT, RESPONSES, MESSAGES = APIS = "/v1/chat/completions", "/v1/responses", "/v1/messages"
PICTURE = object()
_DATA_URL = "data:image/png;base64,AAAA"
_PICTURES = {
    CHAT: {"type": "image_url", "image_url": {"url": _DATA_URL}},
    RESPONSES: {"type": "input_image", "image_url": _DATA_URL},
    MESSAGES: {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}},
}


class Said(NamedTuple):
    """A message. Its parts are strings and `PICTURE`, and each of its calls is an id and an argument."""

    role: str
    parts: tuple = ()
    reasoning: str = ""
    calls: tuple = ()
    answers: str | None = None


def user(*parts):
    return Said("user", parts)


def system(*parts):
    return Said("system", parts)


def assistant(*parts, reasoning="", calls=()):
    return Said("assistant", parts, reasoning, tuple(calls))


def result(call_id, *parts):
    return Said("tool", parts, answers=call_id)


def request_for(api, conversation, *, limit=1, schema=None, tools=False):
    """Every call is of the tool `look`. Reasoning is on, since the APIs' defaults for it differ."""
    parameters = {"type": "object", "properties": {"at": {"type": "string"}}}
    look = {"name": "look", "parameters": parameters}
    if api == CHAT:
        fields = {"messages": list(map(_for_chat, conversation)), "max_tokens": limit}
        fields["tools"] = tools and [{"type": "function", "function": look}]
        fields["response_format"] = schema and {"type": "json_schema", "json_schema": {"schema": schema}}
    elif api == RESPONSES:
        fields = {"input": [it for said in conversation for it in _for_responses(said)]}
        fields |= {"max_output_tokens": limit, "tools": tools and [{"type": "function", **look}]}
        fields["text"] = schema and {"format": {"type": "json_schema", "schema": schema}}
    else:
        fields = {"messages": list(map(_for_messages, conversation)), "max_tokens": limit}
        fields |= {"tools": tools and [{"name": "look", "input_schema": parameters}]}
        fields["output_config"] = schema and {"format": {"type": "json_schema", "schema": schema}}
        fields["thinking"] = {"type": "adaptive"}
    return {"model": "smol"} | {name: value for name, value in fields.items() if value}


def _content(api, said):
    kind = "input_text" if api == RESPONSES else "text"
    return [_PICTURES[api] if part is PICTURE else {"type": kind, "text": part} for part in said.parts]


def _function(argument):
    return {"name": "look", "arguments": json.dumps({"at": argument})}


def _for_chat(said):
    message = {"role": said.role, "content": _content(CHAT, said), "reasoning": said.reasoning}
    calls = [{"id": call_id, "function": _function(argument)} for call_id, argument in said.calls]
    return message | {"tool_calls": calls, "tool_call_id": said.answers}


def _for_responses(said):
    if said.reasoning:
        yield {"type": "reasoning", "content": [{"type": "reasoning_text", "text": said.reasoning}]}
    if said.role == "tool":
        yield {"type": "function_call_output", "call_id": said.answers, "output": _content(RESPONSES, said)}
    elif said.parts:
        yield {"role": said.role, "content": _content(RESPONSES, said)}
    for call_id, argument in said.calls:
        yield {"type": "function_call", "call_id": call_id, **_function(argument)}


def _for_messages(said):
    blocks = _content(MESSAGES, said)
    if said.role == "tool":
        block = {"type": "tool_result", "tool_use_id": said.answers, "content": blocks}
        return {"role": "user", "content": [block]}
    thought = [{"type": "thinking", "thinking": said.reasoning}] if said.reasoning else []
    uses = [{"type": "tool_use", "id": it, "name": "look", "input": {"at": at}} for it, at in said.calls]
    return {"role": said.role, "content": [*thought, *blocks, *uses]}


class Observed(NamedTuple):
    """What came of a request. A refused one has no `start` and no `prompt`."""

    reply: object
    start: object = None
    prompt: str | None = None

    @property
    def warning(self):
        return self.reply.headers.get("X-Tercet-Warning", "")

    @property
    def error(self):
        assert self.reply.status_code == 400, self.reply.text
        return self.reply.json()["error"]


@asynccontextmanager
async def observing(folder, template=None, context=4096):
    """Gives `post(api, body)`, for a gateway with the text files in `folder`."""
    model = ModelSettings(name="smol", source=str(folder), chat_template=template)
    vocabulary = ModelTokenizer(folder / "tokenizer.json")
    async with ScriptedWorker(source=model.source, max_tokens=context) as decode:
        decode.info.models[0].grammars = True
        async with gateway_inside(StaticWorkers(decode=[decode.address]), [model]) as gateway:
            await gateway.ready()

            async def post(api, body):
                answering = asyncio.create_task(decode.answer())
                reply = await gateway.http.post(api, json=body)
                if reply.status_code != 200:
                    answering.cancel()
                    return Observed(reply)
                start = await answering
                return Observed(reply, start, b"".join(map(vocabulary.piece, start.prompt)).decode())

            yield post
