"""For each kind of layer, a right worker passes, and one with a fault fails with that fault's name."""

import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from support.architectures import ARCHITECTURE_MODELS
from support.checkpoints import write_checkpoint
from support.conformance import judge, served
from tercet.conform import expected, tolerances
from tercet_core.settings.process import ModelSettings
from tercet_proto.encodings import decode_page, encode_page, split_page
from tercet_proto.kv_spec import KvSpec
from tercet_workers.backends.torch import attention, loading
from tercet_workers.models import loading as model_loading
from tercet_workers.models.fingerprint import fingerprint_files
from workers.backends.harness import configure

WINDOW_RULES = ("window-pages", "window-size", "window-prefix")
RULES = {
    "prefill": (
        "describe",
        "fingerprint",
        "page-layout",
        "page-rope",
        "page-values",
        "formats",
        *WINDOW_RULES,
    ),
    "decode": ("answers", "handoff-values", "handoff-formats", "fetch-pages", *WINDOW_RULES, "window-edge"),
}
WINDOW = ARCHITECTURE_MODELS["gpt-oss"]["sliding_window"]
RANK = ARCHITECTURE_MODELS["deepseek-v3"]["kv_lora_rank"]


async def verdicts(role, model, *rules, wrap=lambda backend, _: backend, backend="torch", **settings):
    async with served(role, model, wrap, backend=backend, **settings) as address:
        return await judge(address, *(rules or [*RULES[role], "arithmetic"]))


@pytest.mark.parametrize("role", RULES)
@pytest.mark.parametrize(
    ("name", "backend"),
    [("gpt-oss", "torch"), ("deepseek-v3", "torch"), ("mistral-window", "fused"), ("granitemoe", "fused")],
)
async def test_a_right_worker_passes(model_of, name, backend, role):
    found = await verdicts(role, model_of(name), backend=backend, wire_format="int8")
    assert found["FAIL"] == {}
    assert found["skip"].keys() <= (
        set() if "sliding_window" in ARCHITECTURE_MODELS[name] else {*WINDOW_RULES, "window-edge"}
    )


async def test_a_window_that_holds_the_context_is_tested_as_a_dense_model(tmp_path):
    folder = write_checkpoint(tmp_path, "mistral", sliding_window=128)
    async with served("prefill", ModelSettings(name="short", source=str(folder), max_context=128)) as address:
        found = await judge(address, *RULES["prefill"])
    assert (found["FAIL"], found["skip"].keys()) == ({}, set(WINDOW_RULES))


@pytest.fixture(scope="module")
def rerouted(tmp_path_factory):
    """A model, and a copy whose routers are off by 6%, so that it settles some near ties the other way."""
    settings = ARCHITECTURE_MODELS["mixtral"] | {"num_local_experts": 8, "num_experts_per_tok": 1}
    right, other = (write_checkpoint(tmp_path_factory.mktemp("experts"), **settings) for _ in range(2))
    tensors, generator = load_file(right / "model.safetensors"), torch.Generator().manual_seed(0)
    for router in (tensor for name, tensor in sorted(tensors.items()) if name.endswith(".gate.weight")):
        router *= 1 + 0.06 * torch.randn(router.shape, generator=generator)
    save_file(tensors, other / "model.safetensors")
    return [ModelSettings(name="experts", source=str(folder)) for folder in (right, other)]


@pytest.mark.parametrize(("role", "rule"), [("prefill", "page-values"), ("decode", "answers")])
async def test_near_ties_in_routing_do_not_fail_a_worker(rerouted, monkeypatch, role, rule):
    right, other = rerouted
    async with served(role, right, running(other, shape_with()), backend="torch") as address:
        assert (await judge(address, rule, "arithmetic"))["pass"].keys() == {rule, "arithmetic"}
        monkeypatch.setattr(tolerances, "_REROUTED_TOKENS", 0)
        monkeypatch.setattr(expected, "logprob_error", lambda _, by_position: max(by_position))
        assert rule in (await judge(address, rule))["FAIL"], "no token was routed otherwise"


def running(model, change):
    """A back end that runs the model with another shape."""
    config = configure(Path(model.source), pages=256)
    return lambda *_: loading.load(replace(config, shape=change(config.shape)))


def shape_with(**fields):
    return lambda shape: replace(shape, **fields)


def experts_with(**fields):
    return lambda shape: replace(shape, experts=replace(shape.experts, **fields))


@pytest.mark.parametrize(
    ("role", "rules"), [("prefill", ["window-size"]), ("decode", ["window-size", "window-edge"])]
)
@pytest.mark.parametrize(
    ("window", "words"),
    [
        (None, "ignores the sliding window"),
        (WINDOW + 1, "is 41 positions, not 40"),
        (WINDOW - 1, "is 39 positions, not 40"),
    ],
)
async def test_a_wrong_window(model_of, role, rules, window, words):
    model = model_of("gpt-oss")
    found = await verdicts(role, model, *rules, wrap=running(model, shape_with(sliding_window=window)))
    assert [words in found["FAIL"].get(rule, "") for rule in rules] == [True] * len(rules)


@pytest.mark.parametrize(
    ("name", "change", "role", "rule", "words"),
    [
        (
            "gpt-oss",
            shape_with(layers_without_window=frozenset()),
            "decode",
            "window-edge",
            "full layers too",
        ),
        ("gpt-oss", shape_with(sliding_window=32), "decode", "window-edge", "is 32 positions, not 40"),
        ("gpt-oss", experts_with(activation=None), "prefill", "page-values", "use SiLU"),
        ("yarn", shape_with(rope_scaling=None), "prefill", "page-rope", "ignores the scaling of RoPE"),
        (
            "smollm3",
            shape_with(layers_without_rope=frozenset()),
            "prefill",
            "page-values",
            "layers that have none",
        ),
        ("granitemoe", shape_with(logits_divisor=1.0), "decode", "answers", "ignores logits_scaling"),
        ("granitemoe", experts_with(normalised=False), "prefill", "arithmetic", "does not normalise"),
        ("deepseek-v3", experts_with(normalised=False), "decode", "answers", "does not normalise"),
    ],
)
async def test_wrong_arithmetic(model_of, name, change, role, rule, words):
    found = await verdicts(role, model_of(name), rule, wrap=running(model_of(name), change))
    assert words in found["FAIL"][rule]


@pytest.mark.parametrize(
    ("name", "role", "tensor", "value", "words"),
    [
        ("gpt-oss", "prefill", "sinks", -1e4, "ignores the attention sinks"),
        ("gpt-oss", "decode", "sinks", -1e4, "ignores the attention sinks"),
        ("deepseek-v3", "decode", "shared_experts.down_proj", 0, "leaves out the shared experts"),
    ],
)
async def test_weights_that_are_left_out(model_of, tmp_path, name, role, tensor, value, words):
    model = model_of(name)
    tensors = load_file(shutil.copytree(model.source, tmp_path / "other") / "model.safetensors")
    tensors = {key: it.clone().fill_(value) if tensor in key else it.clone() for key, it in tensors.items()}
    save_file(tensors, tmp_path / "other" / "model.safetensors")
    wrap = running(ModelSettings(name=name, source=str(tmp_path / "other")), shape_with())
    assert words in (await verdicts(role, model, "arithmetic", wrap=wrap))["FAIL"]["arithmetic"]


async def test_a_latent_that_is_not_normalised(model_of, monkeypatch):
    monkeypatch.setattr(attention, "_norm", lambda values, _: values.float())
    found = await verdicts("prefill", model_of("deepseek-v3"), "page-layout")
    assert "latent is not normalised" in found["FAIL"]["page-layout"]


class Misread:
    """The real back end, which changes a latent page's [layer][token][dimension] on its way out or in."""

    def __init__(self, backend, info, change):
        self._backend, self._spec, self._change = backend, KvSpec.of(info), change

    def __getattr__(self, name):
        return getattr(self._backend, name)

    def export_page(self, page):
        return self._changed(self._backend.export_page(page))

    def import_page(self, page, data):
        self._backend.import_page(page, self._changed(data))

    def _changed(self, data):
        page = decode_page(data, self.kv_format, self._spec).reshape(self._spec.layers, 32, -1)
        return encode_page(self._change(page[..., :RANK], page[..., RANK:]), self.kv_format, self._spec)


def joined(*parts):
    return np.concatenate(parts, axis=-1)


def neighbours(rotary):
    return np.stack(np.split(rotary, 2, axis=-1), axis=-1).reshape(rotary.shape)


@pytest.mark.parametrize(
    ("role", "change", "rule", "words"),
    [
        ("prefill", lambda c, k: joined(k, c), "page-layout", "rotary part before the latent"),
        (
            "prefill",
            lambda c, k: joined(c.reshape(2, -1), k.reshape(2, -1)),
            "page-layout",
            "and then their rotary parts",
        ),
        ("prefill", lambda c, k: joined(c, neighbours(k)), "page-rope", "neighbouring dimensions"),
        (
            "decode",
            lambda c, k: np.roll(joined(c, k), RANK, -1),
            "handoff-values",
            "rotary part before the latent",
        ),
        (
            "decode",
            lambda c, k: joined(c, k[..., ::2], k[..., 1::2]),
            "handoff-values",
            "neighbouring dimensions",
        ),
    ],
)
async def test_a_wrong_latent_page(model_of, role, change, rule, words):
    found = await verdicts(role, model_of("deepseek-v3"), rule, wrap=lambda *real: Misread(*real, change))
    assert words in found["FAIL"][rule]


class Forgetful:
    """The real back end, which erases layer 0 of pages that have left the window, yet keeps them cached."""

    def __init__(self, backend, info):
        self._backend, self._spec = backend, KvSpec.of(info)

    def __getattr__(self, name):
        return getattr(self._backend, name)

    def run(self, rows):
        samples = self._backend.run(rows)
        for page in (page for row in rows for page in row.pages[: max(row.end - WINDOW, 0) // 32]):
            numbers = decode_page(self._backend.export_page(page), self.kv_format, self._spec)
            for part in split_page(numbers, self._spec)[0]:
                part[:] = 0
            self._backend.import_page(page, encode_page(numbers, self.kv_format, self._spec))
        return samples


@pytest.mark.parametrize("role", RULES)
@pytest.mark.parametrize(
    ("rule", "words"),
    [("window-pages", "sent whole or not at all"), ("window-prefix", "had left the window")],
)
async def test_pages_that_have_lost_their_sliding_layers(model_of, role, rule, words):
    assert words in (await verdicts(role, model_of("gpt-oss"), rule, wrap=Forgetful))["FAIL"][rule]


def unaware(backend, info):
    info.ClearField("kv_layers")
    info.kv_heads, info.head_size = 2, 16
    return backend


def off_by_one(backend, info):
    info.kv_layers[0].window -= 1
    return backend


@pytest.mark.parametrize(
    ("wrap", "words"), [(unaware, "has 2 full and sliding layers"), (off_by_one, "in a window of 39, but")]
)
async def test_layers_that_are_described_wrongly(model_of, monkeypatch, wrap, words):
    monkeypatch.setattr(model_loading, "fingerprint_files", lambda *given: fingerprint_files(*given[:4]))
    failures = (await verdicts("prefill", model_of("gpt-oss"), "describe", "fingerprint", wrap=wrap))["FAIL"]
    assert words in failures["describe"]
    assert "without kv_layers" in failures["fingerprint"]
