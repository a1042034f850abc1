"""Mixed requests while workers are killed, drained, frozen, cut off and slowed, and the disk fills.

By default it is one round of faults on a tiny model. `make chaos` and `make soak` set the variables below.
The seed fixes the requests and the order of the faults, but not how the two meet in time.
"""

import asyncio
import os
import random
import statistics
import time

import aiohttp
import psutil
import pytest
from tokenizers import Tokenizer

from chaos.rig import FAULTS, running_rig
from chaos.work import Crowd, ask, make_cases
from support.checkpoints import write_checkpoint
from support.processes import SMOL, wait_until
from tercet_core.models.engine_shape import read_shape
from tercet_core.models.files import fetch_model
from tercet_core.models.sizing import ModelSize
from tercet_core.settings.process import ModelSettings
from tercet_proto.keys import PAGE_TOKENS

SEED = int(os.environ.get("CHAOS_SEED") or 0)
REQUESTS = int(os.environ.get("CHAOS_REQUESTS") or 0)
"""If set, the real model answers so many."""
SOAK_MINUTES = float(os.environ.get("SOAK_MINUTES") or 0)


@pytest.fixture
def story(tmp_path):
    """A rig, and the cases to send to it."""
    if REQUESTS:
        model, folder, fields = (
            SMOL.model_copy(update={"max_context": 2048}),
            fetch_model(SMOL, weights=True),
            {},
        )
    else:
        folder = write_checkpoint(tmp_path / "model", max_position_embeddings=2048)
        model = ModelSettings(name="smol", source=str(folder))
        # A random model would never close the string that holds its code.
        fields = {
            "logit_bias": {str(Tokenizer.from_file(str(folder / "tokenizer.json")).token_to_id('"')): 100}
        }
    cases = make_cases(random.Random(SEED), 200 if REQUESTS else 60, 48 if REQUESTS else 600, fields)
    with running_rig(
        model, PAGE_TOKENS * ModelSize.of(read_shape(folder)).kv_bytes_per_token, tmp_path
    ) as rig:
        yield rig, cases


def connected(rig):
    return aiohttp.ClientSession(rig.front.url, timeout=aiohttp.ClientTimeout())


async def undisturbed(rig, cases):
    """Each case's answer when it is alone, and what the pool holds when idle."""
    async with connected(rig) as session:
        references = {case: await ask(session, case, "reference") for case in cases}
    loops = [answer for case, answer in references.items() if case.kind == "loop"]
    assert all(answer[0][0] == "code_interpreter_call" for answer in loops), loops
    # On a few prompts, the real model reaches its limit of tokens before it has finished the call.
    assert sum(len(answer) > 1 for answer in loops) >= len(loops) * (0.5 if REQUESTS else 1), loops
    seen = [None]

    def settled():
        time.sleep(0.5)
        seen.append(rig.holdings())
        return seen[-1] == seen[-2]

    wait_until(settled, "the pool to be idle")
    return references, seen[-1]


def account_for_everything(rig, idle):
    deadline = time.monotonic() + 60
    while (held := rig.holdings()) != idle and time.monotonic() < deadline:
        time.sleep(0.3)
    assert held == idle
    assert not any(count for name, count in held.items() if name.endswith(("in use", "sequences", "orphans")))
    for process in rig.processes:
        assert "Traceback" not in (log := process.log()), log[log.index("Traceback") - 300 :][:3000]


@pytest.mark.timeout(3600 if REQUESTS else 400)
async def test_every_request_ends_with_the_reference_text_and_nothing_is_left(story):
    rig, cases = story
    references, idle = await undisturbed(rig, cases)
    chance, done = random.Random(SEED), []

    def break_things():
        while len(done) < len(FAULTS) or crowd.counts["sent"] < REQUESTS:
            for fault, role in chance.sample(FAULTS, len(FAULTS)):
                if crowd.wrong or (len(done) >= len(FAULTS) and crowd.counts["sent"] >= REQUESTS):
                    return
                time.sleep(chance.uniform(0.3, 0.8))
                getattr(rig, fault)(chance.choice(rig.workers[role]))
                wait_until(rig.whole, "every worker to be back")
                done.append(fault)

    async with connected(rig) as session:
        crowd = Crowd(session, references, SEED)
        breaking = asyncio.create_task(asyncio.to_thread(break_things))
        await crowd.run(20, lambda: not breaking.done())
        await breaking
    migrations = rig.front.metric("tercet_gateway_migrations_total")
    print(f"seed {SEED}: {len(done)} faults, {migrations:.0f} migrations, {crowd.counts}")
    assert not crowd.wrong
    assert migrations and crowd.counts["cancelled"] and crowd.counts["right"] > 0.5 * crowd.counts["sent"]
    account_for_everything(rig, idle)


@pytest.mark.skipif(not SOAK_MINUTES, reason="run it with `make soak`")
@pytest.mark.timeout(60 * SOAK_MINUTES + 600)
async def test_memory_is_flat_through_a_soak(story):
    """No process is replaced, since that would hide a leak. Caches fill in the first third."""
    rig, cases = story
    references, idle = await undisturbed(rig, cases)
    chance, faults = random.Random(SEED), [it for it in FAULTS if it[0] not in ("kill", "drain")]
    sizes = {process: [] for process in rig.processes}

    def watch():
        end = time.monotonic() + 60 * SOAK_MINUTES
        while time.monotonic() < end and not crowd.wrong:
            time.sleep(10)
            fault, role = chance.choice(faults)
            getattr(rig, fault)(chance.choice(rig.workers[role]))
            for process, seen in sizes.items():
                seen.append(psutil.Process(process.popen.pid).memory_info().rss / 1e6)

    async with connected(rig) as session:
        crowd = Crowd(session, references, SEED)
        watching = asyncio.create_task(asyncio.to_thread(watch))
        await crowd.run(6, lambda: not watching.done(), pause=0.4)
        await watching
    print(crowd.counts)
    assert not crowd.wrong
    growth = {}
    for process, seen in sizes.items():
        sixths = [statistics.median(seen[n * len(seen) // 6 : (n + 1) * len(seen) // 6]) for n in range(6)]
        print(f"{process.role:8} MB, by sixths:", *(f"{size:.1f}" for size in sixths))
        growth[process] = sixths[-1] / sixths[2]
    assert max(growth.values()) < 1.03
    account_for_everything(rig, idle)
