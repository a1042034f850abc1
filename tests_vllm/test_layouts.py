"""Each kind of parallelism over two pods, with tiny random models, under `tercet up`.

On a CPU, vLLM 0.32 runs no pipeline or expert parallelism, and data parallelism only without experts.
"""

import random

import pytest
import torch
import transformers
from tests_vllm.local_pool import served
from tests_vllm.servers import CONTEXT, WORKER

from support.checkpoints import write_checkpoint

SIZES = {"hidden_size": 256, "num_attention_heads": 4, "num_key_value_heads": 2, "intermediate_size": 128}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 4}
"""Every token uses every expert, so that rounding cannot change the choice."""
ALONE = {"replicas": 0}


def two_pods(**parallelism):
    return {"nodes": 2, "parallelism": parallelism}


LAYOUTS = {
    "tensor into one": (two_pods(), {}),
    "one into tensor": ({}, two_pods()),
    "one into data": ({}, two_pods(data=2)),
    "data into one": (two_pods(data=2), {}),
    "tensor in one pod": (ALONE, {"devices": 2}),
}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    sizes, root = (
        SIZES | {"head_dim": 64, "max_position_embeddings": CONTEXT},
        tmp_path_factory.mktemp("model"),
    )
    mixture = write_checkpoint(root / "mixture", "granitemoe", attention_multiplier=0.125, **sizes, **EXPERTS)
    return mixture, write_checkpoint(root / "dense", **sizes)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_layout_agrees_with_transformers(pytestconfig, tmp_path, folders, layout):
    (prefill, decode), folder = LAYOUTS[layout], folders["data" in layout]
    reference = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    model, rng = {"name": "m", "source": str(folder)}, random.Random(0)
    spec = {"prefill": WORKER | prefill, "decode": WORKER | decode}
    with served(pytestconfig, tmp_path, model, **spec) as client:
        for length in (150, 256, 301, 400):  # Data-parallel engines take them in turn.
            prompt = rng.choices(range(3, 250), k=length)
            reply = client.completions.create(
                model="m", prompt=prompt, max_tokens=1, temperature=0, logprobs=3
            )
            with torch.no_grad():
                expected = reference(torch.tensor([prompt])).logits[0, -1].log_softmax(-1).topk(2).values
            found = sorted(reply.choices[0].logprobs.top_logprobs[0].values(), reverse=True)
            assert found[:2] == pytest.approx(expected.tolist(), abs=0.1)
            assert reply.timings["transferred_tokens"] == (0 if prefill is ALONE else length)
