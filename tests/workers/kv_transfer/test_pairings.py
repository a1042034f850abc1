"""Real workers of different back ends, block sizes and KV formats hand off, and agree with transformers."""

import numpy as np
import pytest

from support.processes import running, worker
from support.sessions import random_prompt, session
from workers.backends.harness import reference

PROMPT, HANDED_OFF, OUTPUT = 131, 128, 6
TOLERANCE = 0.15


@pytest.fixture(scope="module", params=[("f32", "f16"), ("f16", "bf16"), ("bf16", "f32")], ids="-".join)
def torch_workers(request, tiny):
    """Prefill and decode. Each format has a turn in each role."""
    roles = zip(("prefill", "decode"), request.param, strict=True)
    with running(*(worker(role, [tiny], backend="torch", kv_format=name) for role, name in roles)) as both:
        yield both


@pytest.mark.parametrize(("sender", "receiver"), [("torch", "fused"), ("fused", "torch"), ("torch", "torch")])
async def test_the_pair_agrees_with_transformers(tiny, workers, torch_workers, sender, receiver):
    pools, prompt = {"fused": workers, "torch": torch_workers}, random_prompt(PROMPT)
    async with session(pools[sender][0].address) as prefill, session(pools[receiver][1].address) as decode:
        run = await decode.generate(prompt, OUTPUT, prefill=prefill.peer)
    tokens, logprobs = run.answer
    assert (run.report.transferred_tokens, len(tokens)) == (HANDED_OFF, OUTPUT)
    expected, _ = reference(tiny.source, prompt + tokens, list(range(PROMPT, PROMPT + OUTPUT)))
    np.testing.assert_allclose(logprobs, expected[range(OUTPUT), tokens], atol=TOLERANCE)
    np.testing.assert_allclose(logprobs, expected.max(axis=1), atol=TOLERANCE)
