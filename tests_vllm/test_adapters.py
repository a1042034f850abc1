"""LoRA adapters that PEFT has saved, served by `tercet up` on two real servers, against PEFT's own output."""

import json
from concurrent.futures import ThreadPoolExecutor

import peft
import pytest
import torch
import transformers
from tests_vllm.local_pool import served
from tests_vllm.pool import new_prompt
from tests_vllm.servers import POOL

from support.processes import SMOL

ADAPTERS = {
    "small": {"r": 4, "lora_alpha": 16, "target_modules": ["q_proj", "k_proj", "v_proj"]},
    # Its rank is over vLLM's default limit, and is not one that vLLM's option takes.
    "team/large": {"r": 24, "lora_alpha": 48, "target_modules": "all-linear"},
}
NAMES = [SMOL.name, *ADAPTERS]
STORY = (
    "The keeper of the lighthouse climbed the stairs every evening, and wrote down each ship that passed. "
)
TOLERANCE = 0.25
"""vLLM computes in bfloat16, and the reference in float32."""


def base_model():
    return transformers.AutoModelForCausalLM.from_pretrained(SMOL.source, dtype=torch.float32)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    folders = {name: tmp_path_factory.mktemp("adapter") for name in ADAPTERS}
    for seed, (name, options) in enumerate(ADAPTERS.items()):
        torch.manual_seed(seed)
        config = peft.LoraConfig(init_lora_weights=False, task_type="CAUSAL_LM", **options)
        peft.get_peft_model(base_model(), config).save_pretrained(folders[name], save_embedding_layers=False)
    return folders


@pytest.fixture(scope="module")
def client(pytestconfig, folders, tmp_path_factory):
    adapters = [{"name": name, "source": str(folder)} for name, folder in folders.items()]
    model = POOL["spec"]["models"][0] | {"adapters": adapters}
    with served(pytestconfig, tmp_path_factory.mktemp("pool"), model) as client:
        yield client


def complete(client, model, prompt, **fields):
    fields = {"max_tokens": 8, "temperature": 0, "extra_body": {"ignore_eos": True}} | fields
    return client.completions.create(model=model, prompt=prompt, **fields)


def scores(model, prompt, tokens):
    """The log probability of each of `tokens`, and of the likeliest token in its place."""
    with torch.inference_mode():
        rows = model(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1].log_softmax(-1)
    return rows[range(len(tokens)), tokens].tolist(), rows.max(-1).values.tolist()


def test_adapters_are_listed_as_models(client):
    assert [(it.id, it.max_model_len) for it in client.models.list()] == [(name, 1024) for name in NAMES]
    assert client.models.retrieve("team/large").id == "team/large"


def test_each_name_gives_pefts_output_through_a_handoff_in_one_batch(client, folders):
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL.source)
    prompt = tokenizer.encode(STORY * 4 + "My favourite")
    with ThreadPoolExecutor() as threads:
        replies = list(threads.map(lambda name: complete(client, name, prompt, logprobs=0), NAMES))
    models = [base_model(), *(peft.PeftModel.from_pretrained(base_model(), it) for it in folders.values())]
    for name, reply, model in zip(NAMES, replies, models, strict=True):
        assert reply.model == name and reply.timings["transferred_tokens"] == len(prompt)
        scored = reply.choices[0].logprobs
        tokens = [token for text in scored.tokens for token in tokenizer.encode(text)]
        expected, best = scores(model, prompt, tokens)
        assert scored.token_logprobs == pytest.approx(expected, abs=TOLERANCE)
        assert expected == pytest.approx(best, abs=TOLERANCE)
        for other in (it for it in models if it is not model):
            assert scored.token_logprobs != pytest.approx(scores(other, prompt, tokens)[0], abs=TOLERANCE)


@pytest.mark.parametrize("adapter", ADAPTERS)
def test_the_models_own_answer_is_that_of_transformers_beside_an_adapters_stream(client, adapter):
    for name in ADAPTERS:  # vLLM fills its slots as adapters are first used.
        complete(client, name, STORY, max_tokens=1)
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL.source)
    with complete(client, adapter, STORY, max_tokens=500, stream=True) as stream:
        next(stream)
        beside = complete(client, SMOL.name, STORY, logprobs=0).choices[0].logprobs
    tokens = [token for text in beside.tokens for token in tokenizer.encode(text)]
    expected, best = scores(base_model(), tokenizer.encode(STORY), tokens)
    assert beside.token_logprobs == pytest.approx(expected, abs=TOLERANCE)
    assert expected == pytest.approx(best, abs=TOLERANCE)


def test_each_name_has_cached_kv_of_its_own(client):
    prompt = new_prompt(140)
    first, second = ([complete(client, name, prompt, max_tokens=1) for name in NAMES] for _ in range(2))
    assert [it.usage.prompt_tokens_details.cached_tokens for it in first] == [0, 0, 0]
    assert all(it.usage.prompt_tokens_details.cached_tokens >= 128 for it in second)
    assert [it.timings["transferred_tokens"] for it in second] == [0, 0, 0]  # Decode has reported each.


def test_an_adapter_chats_with_its_models_template_and_follows_a_schema(client):
    schema = {"type": "object", "properties": {"wet": {"type": "boolean"}}, "required": ["wet"]}
    form = {"type": "json_schema", "name": "answer", "schema": schema | {"additionalProperties": False}}
    reply = client.responses.create(
        model="small", input="Is the sea wet?", text={"format": form}, max_output_tokens=32, temperature=0
    )
    assert reply.model == "small" and isinstance(json.loads(reply.output_text)["wet"], bool)
