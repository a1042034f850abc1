"""A grammar on real workers, whose model has random weights and would never keep to one."""

import asyncio
import json
import shutil

import jsonschema
import pytest
from tokenizers import Tokenizer

from support.checkpoints import END_OF_TURN
from support.processes import running, worker
from support.sessions import random_prompt, session
from tercet_core.settings.process import ModelSettings
from tercet_proto.v1 import worker_pb2 as pb

ROW = {
    "type": "object",
    "properties": {"kind": {"const": "the same words again"}, "name": {"type": "string", "maxLength": 5}},
    "required": ["kind", "name"],
    "additionalProperties": False,
}
SCHEMA = {"type": "array", "items": ROW, "minItems": 5, "maxItems": 7}
GRAMMAR = f"start: %json {json.dumps(SCHEMA | {'x-guidance': {'whitespace_flexible': False}})}"


def fields(seed, **more):
    sampling = {"seed": seed, "temperature": seed % 2, "top_logprobs": 0}
    return {"grammar": GRAMMAR, "stop_tokens": [END_OF_TURN], "sampling": sampling, "max_tokens": 900, **more}


@pytest.fixture(scope="module")
def others(tiny):
    speedy = worker("decode", [tiny], profile="speed", hot_bytes=40 * 8192)
    with running(speedy, worker("decode", [tiny], backend="torch")) as both:
        yield both


def check(tiny, run):
    assert (run.failure, run.finish, run.tokens[-1]) == (None, pb.FINISH_STOP, END_OF_TURN)
    text = Tokenizer.from_file(f"{tiny.source}/tokenizer.json").decode(run.tokens)
    jsonschema.validate(json.loads(text), SCHEMA)


async def test_the_output_fits_and_is_the_same_after_a_handoff_or_a_move(tiny, prefill, decode):
    for seed in range(4):
        prompt = random_prompt(100, seed)
        alone = await decode.generate(prompt, **fields(seed))
        check(tiny, alone)
        handed = await decode.generate(prompt, **fields(seed, prefill=prefill.peer))
        assert handed.report.transferred_tokens == 96 and handed.answer == alone.answer
        for cut in (1, 17, len(alone.tokens) // 2, len(alone.tokens) - 1):
            moved = await decode.generate(prompt, **fields(seed, output=alone.tokens[:cut]))
            assert moved.tokens == alone.tokens[cut:]


async def test_drafts_and_preemption_change_no_token(decode, others):
    prompts = [random_prompt(60, seed) for seed in range(8)]
    async with session(others[0].address) as speedy:
        for count in (1, 8):
            runs = [
                side.generate(prompts[seed], **fields(seed, tpot_seconds=60))
                for seed in range(count)
                for side in (decode, speedy)
            ]
            answers = [run.answer for run in await asyncio.gather(*runs)]
            assert answers[::2] == answers[1::2]
    assert others[0].metric("tercet_worker_draft_tokens_total", kind="accepted") > 20
    assert others[0].metric("tercet_worker_preemptions_total") > 0


async def test_the_torch_back_end_keeps_to_it_too(tiny, others):
    async with session(others[1].address) as opened:
        for seed in range(2):
            check(tiny, await opened.generate(random_prompt(20), **fields(seed)))


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        ({"grammar": "start: missing"}, "missing"),
        ({"grammar": "{"}, "grammar"),
        ({"grammar": "start: <[999999]>"}, "grammar"),
        ({"grammar": f'start: "a" <[{END_OF_TURN}]> "b"'}, "allows no token"),
        ({"output": [5, 5, 5]}, "grammar"),
        ({"stop_tokens": []}, "stop token"),
    ],
)
async def test_a_grammar_that_cannot_work_fails_only_its_own_sequence(tiny, decode, mistake, words):
    runs = [decode.generate([5, 6], **fields(0, **extra)) for extra in ({}, mistake)]
    good, bad = await asyncio.gather(*runs)
    check(tiny, good)
    assert bad.failure.code == pb.Failure.CODE_INVALID and words in bad.failure.message
    await decode.until_empty()


async def test_others_go_on_while_a_large_schema_is_compiled_and_it_can_be_cancelled(decode):
    strings = {f"s{size}": {"type": "string", "maxLength": size} for size in range(1, 11)}
    large = {"type": "object", "properties": {f"p{it}": {"properties": strings} for it in range(400)}}
    slow = fields(0, grammar=f"start: %json {json.dumps(large)}", max_tokens=2)
    cancelled, waiting = await decode.start_together([[5], [6]], **slow)
    await decode.send(cancels=[cancelled.id])
    quick = await decode.generate([5, 6], 4)
    await waiting.result()
    heard = [event.id for update in decode.updates for event in update.events]
    assert heard.index(quick.id) < heard.index(waiting.id) and waiting.failure is None
    await decode.until_empty()
    assert not cancelled.tokens


async def test_a_model_without_a_tokenizer_is_served_without_grammars(tiny, tmp_path):
    folder = shutil.copytree(tiny.source, tmp_path / "bare", ignore=shutil.ignore_patterns("tokenizer.json"))
    with running(worker("decode", [ModelSettings(name="bare", source=str(folder))])) as (bare,):
        async with session(bare.address) as opened:
            assert not opened.model.grammars
            assert len((await opened.generate([5, 6], 3)).tokens) == 3
            assert "cannot apply a grammar" in (await opened.generate([5], **fields(0))).failure.message
