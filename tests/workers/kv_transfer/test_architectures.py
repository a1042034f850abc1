"""Real workers of each architecture agree with transformers through a handoff, the tiers and a migration."""

from functools import partial

import numpy as np
import pytest
import torch
import transformers

from support.architectures import ARCHITECTURE_MODELS
from support.checkpoints import write_checkpoint
from support.kv_paths import PROMPT_TOKENS, KvPaths, assert_within
from support.processes import running, worker
from support.sessions import random_prompt, session
from tercet_core.models.backend_features import BUILT_IN_FEATURES
from tercet_core.models.engine_shape import read_shape
from tercet_core.settings.process import ModelSettings
from tercet_proto.v1 import worker_pb2 as pb
from workers.backends.test_accuracy import TINY_TOLERANCE

FUSED = [name for name in ARCHITECTURE_MODELS if not any(it in name for it in ("deepseek", "gpt-oss"))]
HOT_BYTES = {"fused": 2**16, "torch": 2**17}
"""For each model: from 5 to 12 pages, which is less than its context."""
EXACT = 0.001


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {
        name: write_checkpoint(tmp_path_factory.mktemp(name), **it)
        for name, it in ARCHITECTURE_MODELS.items()
    }


@pytest.fixture(scope="module")
def pools(folders, tmp_path_factory):
    """For each back end: prefill, a decode worker with a warm tier, and one with a cold tier."""

    def three(backend, names, **settings):
        models = [ModelSettings(name=name, source=str(folders[name])) for name in names]
        hot_bytes = HOT_BYTES[backend] * len(models)
        new = partial(worker, models=models, backend=backend, hot_bytes=hot_bytes, **settings)
        cold = {"cold_bytes": 2**26, "cold_dir": tmp_path_factory.mktemp("kv")}
        return new("prefill"), new("decode", warm_bytes=2**26), new("decode", **cold)

    with running(*three("fused", FUSED), *three("torch", folders, kv_format="f32")) as processes:
        yield {"fused": processes[:3], "torch": processes[3:]}


@pytest.fixture(scope="module")
def roomy(pools):
    with running(worker("decode", pools["fused"][0].settings.models)) as (process,):
        yield process


async def follow(name, folder, prefill, warm, cold):
    def reference(tokens, lengths):
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        with torch.no_grad():
            return model(torch.tensor([tokens])).logits[0, np.array(lengths) - 1].log_softmax(-1).numpy()

    paths = KvPaths(name, random_prompt(PROMPT_TOKENS))
    await paths.handoff(prefill, warm)
    await paths.migration(warm, cold)
    await paths.tier("warm", warm)
    await paths.tier("cold", cold)
    return paths, paths.differences(reference)


def test_fused_is_tested_with_every_model_that_it_runs(folders):
    assert [it for it in folders if read_shape(folders[it]).features <= BUILT_IN_FEATURES["fused"]] == FUSED


@pytest.mark.parametrize("name", ARCHITECTURE_MODELS)
async def test_torch_in_32_bits_is_exact_on_every_path(folders, pools, name):
    _, differences = await follow(name, folders[name], *pools["torch"])
    assert differences.max() < EXACT


@pytest.mark.parametrize("name", FUSED)
async def test_fused_gives_the_same_bits_on_every_path(folders, pools, roomy, name):
    paths, differences = await follow(name, folders[name], *pools["fused"])
    await paths.alone(roomy)
    assert all(answer == paths.answers["alone"] for answer in paths.answers.values())
    assert_within(differences, TINY_TOLERANCE["worst"], folders[name])


@pytest.mark.parametrize("name", FUSED)
async def test_kv_moves_from_fused_to_torch_and_back(folders, pools, name):
    (prefill, _, cold), (_, warm, _) = pools["fused"], pools["torch"]
    _, differences = await follow(name, folders[name], prefill, warm, cold)
    assert_within(differences, TINY_TOLERANCE["worst"], folders[name])


@pytest.mark.parametrize("name", FUSED)
async def test_kv_overflow_on_fused_gives_the_same_bits(pools, roomy, name):
    (_, warm, _), prompt = pools["fused"], random_prompt(300)
    async with session(warm.address) as small, session(roomy.address) as large:
        runs = [await it.generate(prompt, 24, model=name, flex=True) for it in (small, large)]
    assert runs[0].answer == runs[1].answer
    assert warm.metric("tercet_worker_flex_tokens_total", model=name, kv="overflow") >= 300


@pytest.mark.parametrize("name", ["gpt-oss", "deepseek-v3"])
async def test_kv_overflow_on_torch_is_refused_by_name(pools, name):
    async with session(pools["torch"][1].address) as decode:
        run = await decode.generate(random_prompt(500), model=name, flex=True)
    assert run.failure.code == pb.Failure.CODE_TOO_LONG
    assert "KV overflow" in run.failure.message
