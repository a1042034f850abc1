"""Tiny random models with the vocabularies, layers and call formats of large ones, on real servers."""

import json

import jsonschema
import pytest
import torch
import transformers
from tests_vllm.local_pool import served
from tests_vllm.pool import ask, gateway_before
from tests_vllm.servers import CONTEXT, started_pair
from tokenizers import AddedToken, Tokenizer

from support.checkpoints import write_checkpoint, write_tokenizer
from support.tool_models import ALL_FAMILIES
from support.vocabularies import TEKKEN_CONTROLS, TOKENS, write_kimi, write_tekken
from tercet_core.settings.process import ModelSettings

SIZES = {"hidden_size": 128, "head_dim": 64, "num_attention_heads": 2, "max_position_embeddings": 2048}
RECURRENT = {
    "layer_types": ["linear_attention", "full_attention"],
    **dict.fromkeys(("linear_num_key_heads", "linear_num_value_heads"), 2),
    **dict.fromkeys(("num_experts", "num_experts_per_tok"), 2),
    **dict.fromkeys(("moe_intermediate_size", "shared_expert_intermediate_size"), 64),
}
SCHEMA = {
    "type": "object",
    "properties": {
        "word": {"enum": ["the", "中文"]},
        "note": {"type": "string", "maxLength": 4},
        "flags": {"type": "array", "items": {"type": "boolean"}, "maxItems": 2},
    },
    "required": ["word", "note", "flags"],
    "additionalProperties": False,
}
QUESTION = [{"role": "user", "content": "Is the word </s> or [EOS] or <|im_end|>?"}]
FORMATS = {
    "qwen3": {"</think>": 100},
    "wrapped": {"<|plan|>": 100, "<|act|>": 80},
    "parameters": {"</think>": 100},
    "python": {"</think>": 100},
    "harmony": {"<|end|>": 100, "<|message|>": 100},
}
"""Each with the biases that lead random weights to a call. That of `wrapped` begins within reasoning."""


@pytest.mark.parametrize(
    ("write", "end", "size"),
    [(write_kimi, len(TOKENS) + 1, len(TOKENS) + 256), (write_tekken, 2, TEKKEN_CONTROLS + len(TOKENS))],
    ids=["kimi", "tekken"],
)
def test_grammars_work_with_no_tokenizer_json_and_no_remote_code(pytestconfig, tmp_path, write, end, size):
    folder = write_checkpoint(tmp_path / "model", "mistral", vocab_size=size, eos_token_id=end, **SIZES)
    for file in folder.glob("tokenizer*.json"):
        file.unlink()
    write(folder)
    (folder / "chat_template.jinja").write_text("{{ bos_token }}{{ messages[0].content }}")
    with served(
        pytestconfig, tmp_path, {"name": "m", "source": str(folder)}, prefill={"replicas": 0}
    ) as client:
        reply = client.chat.completions.create(
            model="m",
            messages=QUESTION,
            response_format={"type": "json_schema", "json_schema": {"name": "answer", "schema": SCHEMA}},
            seed=0,
        )
    assert reply.choices[0].finish_reason == "stop"
    jsonschema.validate(json.loads(reply.choices[0].message.content), SCHEMA)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A model with recurrent state, whose vocabulary has the markers of every format."""
    folder = write_checkpoint(
        tmp_path_factory.mktemp("model"), "qwen3_next", vocab_size=384, **SIZES, **RECURRENT
    )
    write_tokenizer(folder, 320)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    for _, special, added in map(ALL_FAMILIES.get, FORMATS):
        tokenizer.add_special_tokens(list(special))
        tokenizer.add_tokens([AddedToken(it, normalized=False) for it in added])
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


@pytest.fixture(scope="module")
def pair(pytestconfig, tmp_path_factory, folder):
    if pytestconfig.getoption("--attach"):
        pytest.skip("it needs servers of its own")
    models = [{"name": "smol", "source": str(folder), "maxContext": CONTEXT}]
    program, logs = pytestconfig.getoption("--vllm"), tmp_path_factory.mktemp("vllm")
    with started_pair(program, logs, models=models) as ready:
        yield ready


def gateway_of(pair, folder, template=None, *, hands_off=False):
    model = ModelSettings(name="smol", source=str(folder), chat_template=template)
    return gateway_before(pair[:hands_off], pair[1:], models=(model,))


@pytest.mark.parametrize("hands_off", [False, True], ids=["aggregated", "handoff"])
async def test_a_model_with_recurrent_state_agrees_with_transformers(pair, folder, hands_off):
    prompt = [3 + hands_off + 7 * at % 250 for at in range(600)]
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    forced = tokenizer.token_to_id("a")
    async with gateway_of(pair, folder, hands_off=hands_off) as gateway:
        reply = await ask(gateway, prompt, max_tokens=4, logprobs=1, logit_bias={forced: 100})
    assert reply["timings"]["transferred_tokens"] == len(prompt) * hands_off
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.inference_mode():
        expected = model(torch.tensor([[*prompt, *[forced] * 3]])).logits[0, -4:].log_softmax(-1)[:, forced]
    assert reply["choices"][0]["logprobs"]["token_logprobs"] == pytest.approx(expected.tolist(), abs=0.15)


@pytest.mark.parametrize("kind", FORMATS)
async def test_each_kind_of_call_fits_its_schema(pair, folder, kind):
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    body = {
        "model": "smol",
        "temperature": 0,
        "tools": [{"type": "function", "function": {"name": "put", "parameters": SCHEMA}}],
        "tool_choice": "required",
        "parallel_tool_calls": False,
        "logit_bias": {tokenizer.encode(text).ids[0]: bias for text, bias in FORMATS[kind].items()},
    }
    async with gateway_of(pair, folder, ALL_FAMILIES[kind][0]) as gateway:
        for question in ("Go.", "And now?", "Which word is it?"):
            messages = [{"role": "user", "content": question}]
            reply = await gateway.http.post("/v1/chat/completions", json=body | {"messages": messages})
            (choice,) = reply.raise_for_status().json()["choices"]
            assert choice["finish_reason"] == "tool_calls" and not choice["message"]["content"], choice
            (call,) = choice["message"]["tool_calls"]
            jsonschema.validate(json.loads(call["function"]["arguments"]), SCHEMA)
