"""Which server gets a request for an adapter, from doubles. What real servers answer is in tests_vllm."""

from contextlib import asynccontextmanager
from unittest.mock import Mock

from gateway.clients.test_vllm import IDENTITY, Double, answer, listening, offer
from gateway.harness import gateway_inside, tokens
from support.processes import SMOL
from tercet_core.settings.process import StaticWorkers
from tercet_gateway.clients.vllm import messages
from tercet_gateway.routing.query import RoutingQuery
from tercet_gateway.serving import model_registry
from tercet_gateway.types.request import EngineRequest, SamplingParams

ADAPTERS = {"sql": "a/sql@1", "same": "a/sql@1", "law": "a/law@1"}


def name_of(name, adapter):
    return IDENTITY.model_copy(update={"name": name, "adapter": adapter}).to_name()


def holding(complete, **adapters):
    server = Double(complete)
    server.cards += [{"id": name_of(*it), "max_model_len": None} for it in adapters.items()]
    return server


@asynccontextmanager
async def pool(prefill, decode):
    models = [SMOL, *(SMOL.model_copy(update={"name": name, "adapter": it}) for name, it in ADAPTERS.items())]
    workers = StaticWorkers(prefill=[it.address for it in prefill], decode=[it.address for it in decode])
    async with listening(*prefill, *decode), gateway_inside(workers, models, engine="vllm") as gateway:
        await gateway.ready()
        yield gateway


def test_no_two_names_or_versions_share_a_routes_prefix():
    keys = []
    for adapters in (ADAPTERS, {"sql": "a/sql@2"}):
        cards = holding(answer, **adapters).cards
        worker = messages.worker_state("decode", "", {"data": cards}, {"version": "1"})
        for name, served in worker.models.items():
            request = EngineRequest(name, served.model_revision, "", tokens(33, 0), SamplingParams(0))
            keys += RoutingQuery(request).keys_on(worker)
    assert len(keys) == 6 and len(set(keys)) == 5  # Only the model itself is on both.


async def test_a_handoff_needs_the_same_adapter_on_both_sides_and_all_share_one_tokenizer(monkeypatch):
    monkeypatch.setattr(model_registry, "ModelText", loads := Mock(wraps=model_registry.ModelText))
    prefill, decode = holding(offer, sql="a/sql@1", law="a/law@0"), holding(answer, **ADAPTERS)
    async with pool([prefill], [decode]) as gateway:
        for name, adapter in ADAPTERS.items():
            assert (await gateway.complete(tokens(70, 0), model=name)).json()["model"] == name
            assert decode.bodies[-1]["model"] == name_of(name, adapter)
        assert [body["model"] for body in prefill.bodies] == [name_of("sql", "a/sql@1")]
        assert gateway.metric("tercet_gateway_fallbacks_total", cause="unpaired") == 2
        assert [it["id"] for it in (await gateway.http.get("/v1/models")).json()["data"]] == [
            "smol",
            *ADAPTERS,
        ]
    assert loads.call_count == 1


async def test_an_adapter_that_no_server_holds_is_never_answered_by_the_base(monkeypatch):
    monkeypatch.setattr("tercet_gateway.scheduling.dispatcher.WORKER_WAIT_SECONDS", 0.5)
    async with pool([], [decode := holding(answer, law="a/law@1")]) as gateway:
        reply = await gateway.complete([1], model="sql")
        assert reply.json()["error"]["code"] == "no_worker" and not decode.bodies
