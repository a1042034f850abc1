"""Real weights agree with transformers through a handoff, the tiers and a migration, and pass `conform`."""

from functools import partial

import pytest
from tests_models.real_models import REAL_MODELS, reference_logprobs
from tokenizers import Tokenizer

from support.conformance import judge
from support.kv_paths import PROMPT_TOKENS, KvPaths
from support.processes import running, worker
from tercet_core.models.engine_shape import read_shape
from tercet_core.models.files import fetch_model
from workers.backends.test_accuracy import REAL_TOLERANCE

CONTEXT = 160
TEXT = (
    "Notes from a week on the canal.\n\nOn Monday we left the basin at dawn and worked through eleven locks. "
    "Each took about twelve minutes: close the gates, wind the paddles, wait for the water, and push. "
    "On Tuesday it rained, so we moored beside a bakery and read. On Wednesday the engine overheated, "
    "because weed had wrapped itself around the propeller, and my sister cut it free with the bread knife. "
    "On Thursday we crossed the aqueduct, which is forty metres above the river and has no railing. "
    "On Friday we reached the tunnel, where boats must wait for a green light, and where the crew of a "
    "coal barge told us how the boatmen used to lie on their backs and walk along the roof."
)


def new_worker(name, backend, role, **settings):
    """Its hot tier holds one context."""
    model = REAL_MODELS[name].model_copy(update={"max_context": CONTEXT})
    page_bytes = read_shape(fetch_model(model, weights=True)).kv_spec.page_bytes("bf16")
    return worker(role, [model], backend=backend, hot_bytes=CONTEXT // 32 * page_bytes, **settings)


@pytest.mark.parametrize(("first", "then"), [("fused", "fused"), ("fused", "torch")])
@pytest.mark.parametrize("name", REAL_MODELS)
async def test_every_path_agrees_with_transformers(tmp_path, name, first, then):
    """No more than two workers run at a time, to save memory."""
    folder = fetch_model(REAL_MODELS[name], weights=True)
    paths = KvPaths(
        name, Tokenizer.from_file(str(folder / "tokenizer.json")).encode(TEXT).ids[:PROMPT_TOKENS]
    )
    with running(new_worker(name, then, "decode", warm_bytes=2**28)) as (warm,):
        with running(new_worker(name, first, "prefill")) as (prefill,):
            await paths.handoff(prefill, warm)
        await paths.tier("warm", warm)
        with running(new_worker(name, first, "decode", cold_bytes=2**28, cold_dir=tmp_path)) as (cold,):
            await paths.migration(warm, cold)
            warm.kill()
            await paths.tier("cold", cold)
    differences = paths.differences(partial(reference_logprobs, folder))
    print(f"{name}, {first} then {then}: largest difference {differences.max():.2f}")
    assert differences.max() < REAL_TOLERANCE["worst"]
    if first == then:
        assert all(answer == paths.answers["handoff"] for answer in paths.answers.values())


@pytest.mark.parametrize(
    ("role", "rules"),
    [("prefill", ("page-layout", "page-rope", "page-values")), ("decode", ("answers", "handoff-values"))],
)
@pytest.mark.parametrize("name", REAL_MODELS)
async def test_conform_accepts_its_numbers(name, role, rules):
    with running(new_worker(name, "fused", role)) as (process,):
        found = await judge(process.address, "describe", "fingerprint", "arithmetic", *rules)
    assert found["pass"].keys() == {"describe", "fingerprint", "arithmetic", *rules}
