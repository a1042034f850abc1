"""`weights: int8` in a worker."""

from types import SimpleNamespace

import pytest

from support.conformance import judge, served
from support.processes import worker
from tercet_core.errors import TercetError
from tercet_workers.models import loading


def load(model, weights):
    (loaded,) = loading.load_models(
        worker("decode", [model.model_copy(update={"weights": weights})]).settings
    )
    return loaded


def test_the_format_reaches_the_back_end_and_the_fingerprint(tiny):
    auto, bf16, int8 = (load(tiny, weights) for weights in ("auto", "bf16", "int8"))
    assert auto.info.fingerprint == bf16.info.fingerprint != int8.info.fingerprint
    assert ["int8" in it.backend.description for it in (auto, bf16, int8)] == [False, False, True]


def test_a_back_end_that_ignores_the_format_is_refused(tiny, monkeypatch):
    monkeypatch.setattr(loading, "find_backend", lambda name: lambda _: SimpleNamespace(close=lambda: None))
    with pytest.raises(TercetError, match="model tiny has weights: int8, which the fused back end lacks"):
        load(tiny, "int8")


@pytest.mark.parametrize("role", ["prefill", "decode"])
async def test_it_conforms(tiny, role):
    async with served(role, tiny.model_copy(update={"weights": "int8"})) as address:
        found = await judge(address, "fingerprint", {"prefill": "page-values", "decode": "answers"}[role])
    assert len(found["pass"]) == 2
