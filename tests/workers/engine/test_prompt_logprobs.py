"""A real worker scores prompts, whatever it has cached and however little room it has."""

import pytest

from support.processes import running, worker
from support.sessions import new_tenant, random_prompt, session
from tercet_proto.v1 import worker_pb2 as pb

PAGE_BYTES = 2 * 2 * 2 * 32 * 16 * 2
SCORED = {"prompt_logprobs": True, "sampling": {"top_logprobs": 3}}


@pytest.fixture(scope="module")
def small(tiny):
    with running(worker("decode", [tiny], hot_bytes=12 * PAGE_BYTES, warm_bytes=200 * PAGE_BYTES)) as (one,):
        yield one


@pytest.mark.parametrize(
    ("length", "flex"), [(2, False), (33, False), (300, False), (300, True), (500, True)]
)
async def test_a_prompts_scores_are_those_of_generating_it(small, length, flex):
    """500 tokens overflow the hot tier. All are cached by the time that they are scored."""
    sampling = {"temperature": 2, "repetition_penalty": 1.5, "top_logprobs": 3}
    fields = {"tenant": new_tenant(), "flex": flex, "sampling": sampling}
    async with session(small.address) as decode:
        written = await decode.generate([7], length + 1, **fields)
        scored = await decode.generate([7, *written.tokens[:-2]], 2, prompt_logprobs=True, **fields)
    assert scored.prompt_logprobs + scored.logprobs == written.logprobs
    assert scored.tokens == written.tokens[-2:] and scored.report.cached_tokens == 0
    assert not small.metric("tercet_worker_draft_tokens_total")


async def test_prompts_scored_together_get_what_each_gets_alone(prefill, decode):
    prompts = [random_prompt(length) for length in (1, 255, 256, 257, 258, 700, 3)]
    alone = [await decode.generate(prompt, 1, **SCORED) for prompt in prompts]
    runs = await decode.start_together(prompts, 1, prefill=prefill.peer, **SCORED)
    for prompt, run, expected in zip(prompts, runs, alone, strict=True):
        assert (await run.result()).prompt_logprobs == expected.prompt_logprobs
        assert (len(run.prompt_logprobs), run.answer) == (len(prompt) - 1, expected.answer)


@pytest.mark.parametrize("fields", [{"sampling": {}}, {"output": [5]}])
async def test_scoring_needs_top_logprobs_and_no_output(decode, fields):
    run = await decode.generate([3, 4], **(SCORED | fields))
    assert run.failure.code == pb.Failure.CODE_INVALID and "prompt_logprobs" in run.failure.message
