"""Routing between vLLM servers that report their caches, as a pure decision."""

import asyncio
import random
from base64 import b64encode

import pytest

from gateway.routing.test_router import VLLM, request, reserved, routed, short_keys, worker
from tercet_gateway.clients.vllm import messages
from tercet_gateway.clients.vllm.cache_reports import record_report
from tercet_gateway.routing.query import Route
from tercet_gateway.routing.scorers import is_far_busier
from tercet_gateway.types.images import Image
from tercet_proto.keys import root_key


def server(role, *held, hybrid=False, complete=True):
    """`held` has the tokens that each of its engines caches."""
    made, status = worker(role, capabilities=VLLM), {"complete": complete, "hybrid": hybrid, "removed": ""}
    for rank, tokens in enumerate(held):
        added = b64encode(short_keys([1] * tokens))
        record_report(made, {"engine": rank, "engines": len(held), "added": added, **status})
    return made


def test_the_salt_is_the_root_of_the_page_keys():
    salt = messages.request_fields(request(64, tenant="a"), server("decode"))["cache_salt"]
    assert bytes.fromhex(salt) == root_key(b"a", "a")


def test_a_prompt_that_decode_caches_skips_prefill_only_if_it_is_sure_to_hit():
    prefill = server("prefill", 0)
    assert routed(request(1000), [prefill, decode := server("decode", 960)]) == Route(decode, tokens=32)
    for decode in (server("decode", 960, hybrid=True), server("decode", 960, 0)):
        found = routed(request(1000), [prefill, server("decode", 0), decode])
        assert (found.decode, found.prefill) == (decode, prefill)


def test_no_server_is_expected_to_fetch_from_a_peer():
    prefill, decode, draining = server("prefill", 0), server("decode", 512), server("decode", 992)
    assert routed(request(1000), [prefill, decode], kv_source=draining) == Route(decode, prefill, None, 992)


@pytest.mark.parametrize(("complete", "images", "kept"), [(True, 0, 0), (True, 1, 3), (False, 0, 3)])
async def test_what_was_sent_is_remembered_while_it_may_not_be_reported(complete, images, kept):
    decode = server("decode", 0, complete=complete)
    decode.models = {"m": decode.models["m"]._replace(images=True)}
    decode.capabilities = decode.capabilities._replace(report_lag_seconds=0.01)
    reserved(request(100, images=[Image("", b"", 1)] * images), [decode]).release()
    assert len(decode.prefix_index) == 3
    await asyncio.sleep(0.02)
    assert len(decode.prefix_index) == kept


@pytest.mark.parametrize(
    ("held", "rank"),
    [
        ((0, 0, 0), None),
        ((512, 512, 512), None),
        ((0, 128, 0), None),
        ((0, 512, 768), 2),
        ((128, 512, 128), 1),
    ],
)
def test_an_engine_is_named_only_for_a_worthwhile_hit(held, rank):
    found = routed(request(1000), [server("prefill", *held), server("decode", *held)])
    assert (found.prefill_engine, found.decode_engine) == (rank, rank)


@pytest.mark.parametrize("seed", range(20))
def test_a_burst_for_one_prefix_leaves_no_engine_far_busier(seed):
    chance = random.Random(seed)
    decode = server("decode", 0, 992, *chance.choices([0, 512, 992], k=chance.randrange(6)))
    loads = [chance.randrange(12) for _ in decode.engines]
    lines = (f'vllm:num_requests_running{{engine="{rank}"}} {it}\n' for rank, it in enumerate(loads))
    messages.record_load(decode, "".join(lines))
    while (rank := reserved(request(1000), [decode]).route.decode_engine) is not None:
        assert len(decode.engines[rank].prefix_index) and not is_far_busier(loads[rank], min(loads))
        loads[rank] += 1
    assert is_far_busier(loads[1], min(loads))


def test_a_conversation_stays_on_a_busier_server_but_a_shared_prefix_need_not():
    home, idle = server("decode", 512), server("decode", 0)
    home.reported_sequences, home.recent_cache_writes = 2, 4000
    assert routed(request([1] * 512 + [2] * 1000), [home, idle]).decode is home
    reserved(request([1] * 512 + [3] * 1000), [home])
    assert routed(request([1] * 512 + [2] * 1000), [home, idle]).decode is idle
