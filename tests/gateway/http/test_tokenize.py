"""`/tokenize`, `/detokenize` and `/tokenizer_info`."""

import asyncio

import pytest
from tokenizers import Tokenizer

from gateway.harness import BOS_TEMPLATE, QUESTION, gateway_inside
from gateway.scripted_worker import ScriptedWorker
from tercet_core.settings.process import ModelSettings, StaticWorkers
from tercet_gateway.http.completions.tokenize import MAX_TOKENS

TOOLS = [{"type": "function", "function": {"name": "look_up", "parameters": {"type": "object"}}}]


@pytest.fixture
async def served(text_folders):
    """A model whose tokenizer adds BOS."""
    model = ModelSettings(name="smol", source=str(text_folders["sentencepiece"]))
    async with ScriptedWorker(source=model.source, max_tokens=2000) as worker:
        worker.info.models[0].grammars = True
        async with gateway_inside(StaticWorkers(decode=[worker.address]), [model]) as gateway:
            await gateway.connected(decode=1)
            yield gateway.http, worker


async def test_a_prompt_gets_the_tokenizers_own_tokens_even_past_the_context(served, text_folders):
    http, own = served[0], Tokenizer.from_file(str(text_folders["sentencepiece"] / "tokenizer.json"))
    for text, special in (("the é🦜</s>", True), ("the é🦜</s>", False), ("", False), ("a " * 3000, None)):
        body = {"prompt": text, "add_special_tokens": special, "return_token_strs": True}
        reply, expected = (
            await http.post("/tokenize", json=body),
            own.encode(text, None, False, special is not False),
        )
        counts = {"count": len(expected), "max_model_len": 2000}
        assert reply.json() == {"tokens": expected.ids, "token_strs": expected.tokens, **counts}
        decoded = await http.post("/detokenize", json={"model": "smol", "tokens": expected.ids})
        assert decoded.json() == {"prompt": own.decode(expected.ids, skip_special_tokens=False)}
    info = (await http.get("/tokenizer_info")).json()
    assert info == {"bos_token": "<s>", "eos_token": "</s>", "chat_template": BOS_TEMPLATE}


async def test_messages_get_the_prompt_that_a_chat_completion_sends(served):
    http, worker = served
    begun = [*QUESTION, {"role": "assistant", "content": "It is </s>"}]
    for fields in (
        {"messages": QUESTION, "tools": TOOLS},
        {"messages": begun, "continue_final_message": True},
    ):
        chat = asyncio.create_task(http.post("/v1/chat/completions", json={"model": "smol", **fields}))
        start = await worker.answer()
        await chat
        assert (await http.post("/tokenize", json=fields)).json()["tokens"] == start.prompt


async def test_bad_input_is_refused_by_name(served):
    long = "b" * (MAX_TOKENS + 1)
    for path, body, param, code in (
        ("/tokenize", {}, "prompt", "missing_required_parameter"),
        ("/tokenize", {"prompt": [1]}, "prompt", "invalid_value"),
        ("/tokenize", {"prompt": "a", "model": "other"}, "model", "model_not_found"),
        ("/tokenize", {"prompt": "a", "model": []}, "model", "invalid_value"),
        ("/tokenize", {"prompt": "a", "tools": TOOLS}, "tools", "unknown_parameter"),
        ("/tokenize", {"prompt": "a", "messages": QUESTION}, "prompt", "invalid_value"),
        ("/tokenize", {"messages": QUESTION, "chat_template": "a"}, "chat_template", "unknown_parameter"),
        (
            "/tokenize",
            {"messages": QUESTION, "add_special_tokens": True},
            "add_special_tokens",
            "unsupported_parameter",
        ),
        ("/tokenize", {"prompt": long}, "prompt", "context_length_exceeded"),
        (
            "/tokenize",
            {"messages": [{"role": "user", "content": long}]},
            "messages",
            "context_length_exceeded",
        ),
        ("/detokenize", {"tokens": [5] * len(long)}, "tokens", "context_length_exceeded"),
        ("/detokenize", {"tokens": [2**70]}, "tokens", "invalid_value"),
        ("/detokenize", {"tokens": [-1]}, "tokens", "invalid_value"),
        ("/detokenize", {"tokens": ["a"]}, "tokens[0]", "invalid_value"),
    ):
        error = (await served[0].post(path, json=body)).json()["error"]
        assert (error["param"], error["code"]) == (param, code)


async def test_a_pool_of_several_models_needs_the_name(text_folders):
    models = [ModelSettings(name=name, source=str(text_folders["sentencepiece"])) for name in "ab"]
    async with (
        ScriptedWorker() as worker,
        gateway_inside(StaticWorkers(decode=[worker.address]), models) as it,
    ):
        assert (await it.http.post("/tokenize", json={"prompt": "a"})).json()["error"]["param"] == "model"
        assert (await it.http.get("/tokenizer_info?model=b")).json()["eos_token"] == "</s>"
