"""all-MiniLM-L6-v2 on vLLM, through the official client."""

import numpy as np
import openai
import pytest
import transformers
from tests_vllm.pool import gateway_before
from tests_vllm.servers import MINILM, relayed, started, wait_ready

from tercet_core.models.files import fetch_model

TEXTS = ["The cat sat on the mat.", "  Où est le CAFÉ? 猫 🦜\n", "word " * 254, "[CLS] a [SEP] b", "x"]


@pytest.fixture(scope="module")
def server(pytestconfig, tmp_path_factory):
    if pytestconfig.getoption("--attach"):
        pytest.skip("it needs a server of its own")
    model = {"name": MINILM.name, "source": MINILM.source, "task": "embed"}
    fields = {"models": [model], "vllm": {"args": ["--enforce-eager", "--dtype=float32"]}}
    with started(
        pytestconfig.getoption("--vllm"), "decode", tmp_path_factory.mktemp("embed"), **fields
    ) as it:
        yield wait_ready(it)[0]


@pytest.fixture(scope="module")
def expected():
    """The token ids, and what the model's `modules.json` describes: their mean state, of length 1."""
    folder = fetch_model(MINILM, weights=True)
    tokenizer, model = (
        transformers.AutoTokenizer.from_pretrained(folder),
        transformers.AutoModel.from_pretrained(folder),
    )
    encoded = [tokenizer(text, return_tensors="pt") for text in TEXTS]
    means = np.stack([model(**it).last_hidden_state[0].mean(0).detach().numpy() for it in encoded])
    return [it.input_ids[0].tolist() for it in encoded], means / np.linalg.norm(means, axis=1, keepdims=True)


def client_of(gateway):
    transport = openai.DefaultAsyncHttpxClient(trust_env=False)
    return openai.AsyncOpenAI(
        base_url=f"{gateway.http.base_url}/v1", api_key="-", http_client=transport, max_retries=0
    )


async def test_every_form_of_input_gives_the_models_own_vectors(server, expected):
    ids, vectors = expected
    async with gateway_before([], [server], models=[MINILM]) as gateway, client_of(gateway) as client:
        for given, count in ((TEXTS, 5), (TEXTS[0], 1), (ids, 5), (ids[0], 1)):
            for form in ({}, {"encoding_format": "float"}):
                reply = await client.embeddings.create(model=MINILM.name, input=given, **form)
                np.testing.assert_allclose([it.embedding for it in reply.data], vectors[:count], atol=1e-5)
                assert reply.usage.prompt_tokens == sum(map(len, ids[:count]))
        for fields, param in (
            ({"input": "word " * 255}, "input"),
            ({"input": "a", "dimensions": 64}, "dimensions"),
        ):
            with pytest.raises(openai.BadRequestError) as raised:
                await client.embeddings.create(model=MINILM.name, **fields)
            assert raised.value.param == param


async def test_a_batch_that_fails_goes_to_another_worker(server, expected):
    async with relayed(server) as broken, gateway_before([], [broken, server], models=[MINILM]) as gateway:
        await gateway.connected(decode=2)
        broken.on_reply = lambda path, reply: {} if path == "/v1/embeddings" else reply
        reply = await gateway.http.post(
            "/v1/embeddings", json={"model": MINILM.name, "input": TEXTS[:2] * 100}
        )
        found = [it["embedding"] for it in reply.json()["data"]]
        np.testing.assert_allclose(found, np.tile(expected[1][:2], (100, 1)), atol=1e-5)
        assert gateway.metric("tercet_gateway_migrations_total") == len(broken.bodies) > 0
