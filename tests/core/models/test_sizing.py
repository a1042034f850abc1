import dataclasses
import re

import pytest

from support.processes import SMOL
from tercet_core.errors import ManifestError, UnsupportedModelError
from tercet_core.models.engine_shape import read_shape
from tercet_core.models.files import fetch_model
from tercet_core.models.sizing import MIB, ModelSize, estimate_memory, plan_memory
from tercet_core.settings.process import WorkerSettings

PAGE_BYTES = 30 * 2 * 3 * 32 * 64 * 2


def plan(models=(SMOL,), **settings):
    shapes = [read_shape(fetch_model(SMOL, weights=False))] * len(models)
    return plan_memory(WorkerSettings(pool="p", role="decode", models=models, **settings), shapes)


def test_the_default_holds_two_full_contexts():
    (model,) = plan().models
    assert (model.context, model.pages, model.kv_bytes) == (8192, 512, 512 * PAGE_BYTES)
    assert model.weight_bytes == pytest.approx(2 * 134_515_008, rel=0.001)


def test_an_f32_cache_takes_twice_the_bytes_or_holds_half_the_pages():
    assert plan(kv_format="f32").models[0].kv_bytes == 2 * plan(kv_format="f16").models[0].kv_bytes
    assert plan(kv_format="f32", hot_bytes=90 * MIB).models[0].pages == 64
    assert plan(hot_bytes=90 * MIB).models[0].pages == 128


def test_8_bit_weights_take_a_byte_and_a_share_of_a_scale():
    models = [SMOL, SMOL.model_copy(update={"weights": "int8"})]
    wide, narrow = plan(models).models
    assert (narrow.weight_bytes, narrow.kv_bytes) == (wide.weight_bytes * 66 / 128, wide.kv_bytes)
    sizes = [ModelSize.of(read_shape(fetch_model(SMOL, weights=False)))] * 2
    settings = WorkerSettings(pool="p", role="decode", models=models)
    assert estimate_memory(settings, sizes) == plan(models).peak_bytes


def test_what_a_gpu_holds_takes_none_of_the_hosts_memory():
    large = plan([SMOL, SMOL], backend="torch-cuda", hot_bytes=60 << 30)
    assert large.total_bytes == plan(backend="torch-cuda").total_bytes


@pytest.mark.parametrize("backend", ["fused", "torch", "torch-cuda"])
@pytest.mark.parametrize("kv_format", ["auto", "f32"])
def test_the_estimate_agrees_with_the_plan(backend, kv_format):
    settings = WorkerSettings(pool="p", role="decode", models=[SMOL], backend=backend, kv_format=kv_format)
    shape = read_shape(fetch_model(SMOL, weights=False))
    assert estimate_memory(settings, [ModelSize.of(shape)]) == plan_memory(settings, [shape]).peak_bytes


def test_models_share_the_hot_size():
    assert [model.pages for model in plan([SMOL, SMOL], hot_bytes=11 * PAGE_BYTES).models] == [5, 5]


def test_a_size_too_small_names_the_least_that_works():
    with pytest.raises(ManifestError, match=r"spec\.decode\.kvCache\.hot\.size.* 720Ki"):
        plan(hot_bytes=PAGE_BYTES - 1)
    assert plan(hot_bytes=720 * 1024).models[0].pages == 1


@pytest.mark.parametrize("weights", ["bf16", "int8"])
@pytest.mark.parametrize(
    ("setting", "field"),
    [
        ("hot_bytes", "kvCache.hot.size"),
        ("warm_bytes", "kvCache.warm.size"),
        ("cold_bytes", "kvCache.cold.size"),
        ("weight_bytes", "weightMemory"),
    ],
)
def test_the_size_that_a_refusal_names_is_the_least_for_every_model(setting, field, weights):
    small = read_shape(fetch_model(SMOL, weights=False))
    shapes = [small, dataclasses.replace(small, layers=41), small]
    models = [SMOL.model_copy(update={"name": name, "weights": weights}) for name in "abc"]

    def plan_with(size):
        return plan_memory(WorkerSettings(pool="p", role="prefill", models=models, **{setting: size}), shapes)

    with pytest.raises(ManifestError, match=f"spec.prefill.{field} cannot hold") as refusal:
        plan_with(1)
    least = int(re.search(r"set it to (\d+)Ki or more", str(refusal.value))[1])
    assert all(model.pages for model in plan_with(least << 10).models)
    with pytest.raises(ManifestError, match=f" of b; set it to {least}Ki"):
        plan_with(least - 1 << 10)


@pytest.mark.parametrize(("budget", "held"), [(1, 1), (2.5, 2.5), (3, 3), (100, 3)])
def test_only_the_weights_that_fit_in_weight_memory_count(budget, held):
    size, models = ModelSize.of(read_shape(fetch_model(SMOL, weights=False))), [SMOL] * 3
    limited = plan(models, weight_bytes=int(budget * size.weight_bytes))
    assert limited.weight_bytes == held * size.weight_bytes
    assert plan(models).total_bytes - limited.total_bytes == (3 - held) * size.weight_bytes
    settings = WorkerSettings(pool="p", role="decode", models=models, weight_bytes=budget * size.weight_bytes)
    assert estimate_memory(settings, [size] * 3) == limited.peak_bytes


def test_a_context_that_cannot_be_served_names_its_model():
    with pytest.raises(UnsupportedModelError, match="model long: maxContext is 9000"):
        plan([SMOL, SMOL.model_copy(update={"name": "long", "max_context": 9000})])


def test_only_the_models_that_can_be_in_memory_together_get_room_for_buffers():
    def headroom(count, **settings):
        planned = plan([SMOL] * count, **settings)
        return planned.peak_bytes - planned.total_bytes

    assert headroom(8, weight_bytes=2 * plan().weight_bytes) == headroom(2) < headroom(3)
