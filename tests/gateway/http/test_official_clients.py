"""The gateway against what the official clients can send, and what their helpers take for granted."""

import asyncio
from collections.abc import Iterator
from types import UnionType
from typing import Literal, Union, get_args, get_origin, get_type_hints

import anthropic
import openai
import pytest
from anthropic.types import message_count_tokens_params, message_create_params
from anthropic.types.beta import message_create_params as beta_params
from openai.types import completion_create_params as completion_params
from openai.types.chat import completion_create_params as chat_params
from openai.types.responses import response_create_params

from gateway.harness import QUESTION, gateway_inside
from gateway.scripted_worker import ScriptedWorker
from tercet_core.settings.process import StaticWorkers
from tercet_gateway.http.completions.request import ChatBody, CompletionBody, parse_request
from tercet_gateway.http.messages.request import parse_count_body, parse_message_body
from tercet_gateway.http.responses.request import parse_response_body
from tercet_gateway.types.errors import RequestError

CHAT = {"model": "smol", "messages": QUESTION}
SENT_AS_HEADERS = {"betas", "user_profile_id", "workspace_id"}
each_request = pytest.mark.parametrize(
    ("params", "parse", "good"),
    [
        (chat_params.CompletionCreateParamsBase, lambda it: parse_request(ChatBody, it), CHAT),
        (
            completion_params.CompletionCreateParamsBase,
            lambda it: parse_request(CompletionBody, it),
            {"model": "smol", "prompt": "a"},
        ),
        (
            response_create_params.ResponseCreateParamsBase,
            parse_response_body,
            {"model": "smol", "input": "a"},
        ),
        (message_create_params.MessageCreateParamsBase, parse_message_body, CHAT | {"max_tokens": 1}),
        (beta_params.MessageCreateParamsBase, parse_message_body, CHAT | {"max_tokens": 1}),
        (message_count_tokens_params.MessageCountTokensParams, parse_count_body, CHAT),
    ],
    ids=["chat", "completions", "responses", "messages", "beta messages", "count"],
)


def code_of(parse, fields):
    try:
        parse(fields)
    except RequestError as error:
        return error.code
    return None


def named_values(hint) -> Iterator[object]:
    if get_origin(hint) is Literal:
        yield from get_args(hint)
    elif get_origin(hint) in (Union, UnionType):
        for option in get_args(hint):
            yield from named_values(option)


@each_request
def test_no_parameter_or_named_value_of_theirs_is_taken_for_a_mistake(params, parse, good):
    hints = {name: hint for name, hint in get_type_hints(params).items() if name not in SENT_AS_HEADERS}
    assert hints.keys() >= good.keys()
    for name, hint in hints.items():
        assert code_of(parse, good | {name: "anything"}) != "unknown_parameter", name
        for value in named_values(hint):
            assert code_of(parse, good | {name: value}) in (None, "unsupported_parameter"), (name, value)


async def test_choices_open_in_order_whichever_has_text_first():
    """The helper keeps them in a list, in the order in which it meets them."""
    async with ScriptedWorker() as decode, gateway_inside(StaticWorkers(decode=[decode.address])) as gateway:
        await gateway.ready()
        transport = openai.DefaultAsyncHttpxClient(trust_env=False)
        url = str(gateway.http.base_url.join("/v1"))

        async def ask():
            async with (
                openai.AsyncOpenAI(base_url=url, api_key="x", http_client=transport) as client,
                client.chat.completions.stream(**CHAT, n=3, stop="ab", max_tokens=4) as stream,
            ):
                return await stream.get_final_completion()

        asking = asyncio.create_task(ask())
        first = await decode.next_start()
        decode.send(first, tokens=[81])  # An "a", which is held back as the start of the stop string.
        second, third = await decode.next_start(), await decode.next_start()
        for start, token in ((third, 85), (second, 84), (first, 83)):
            decode.send(start, tokens=[token, 2], finish="FINISH_STOP")
        choices = (await asking).choices
    assert [(it.index, it.message.content) for it in choices] == [(0, "ac"), (1, "d"), (2, "e")]


@pytest.mark.parametrize("api", ["chat", "responses", "messages"])
async def test_a_request_that_brought_workers_down_is_not_sent_again(api):
    """By default the clients repeat any 5xx twice, which would cost three times the workers."""
    async with ScriptedWorker() as decode, gateway_inside(StaticWorkers(decode=[decode.address])) as gateway:
        await gateway.ready()
        sdk = anthropic if api == "messages" else openai
        options = {"api_key": "x", "http_client": sdk.DefaultAsyncHttpxClient(trust_env=False)}
        if api == "messages":
            client = anthropic.AsyncAnthropic(base_url=str(gateway.http.base_url), **options)
            asking = client.messages.create(**CHAT, max_tokens=1)
        else:
            client = openai.AsyncOpenAI(base_url=str(gateway.http.base_url.join("/v1")), **options)
            create = client.chat.completions.create if api == "chat" else client.responses.create
            asking = create(model="smol", **{"messages" if api == "chat" else "input": QUESTION})

        async def crash():
            while True:
                decode.send(
                    await decode.starts.get(), failure={"code": "CODE_INTERNAL", "message": "crashed"}
                )

        crashing = asyncio.create_task(crash())
        async with client:
            with pytest.raises(sdk.InternalServerError, match="tries on decode workers failed"):
                await asking
        crashing.cancel()
        assert gateway.metric("tercet_gateway_errors_total", code="worker_failed") == 1
