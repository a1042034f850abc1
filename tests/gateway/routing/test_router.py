"""Which workers a request goes to, as a pure decision."""

import random
from collections import Counter
from dataclasses import replace

import pytest

from tercet_gateway.clients.vllm.messages import CAPABILITIES as VLLM
from tercet_gateway.routing.query import KvSource, Route, RoutingQuery, UnschedulableReason
from tercet_gateway.routing.router import route
from tercet_gateway.routing.worker_state import InflightLoad, ServedModel, WorkerCapabilities, WorkerState
from tercet_gateway.scheduling.dispatcher import Reservation
from tercet_gateway.types.request import EngineRequest, ModelRevision, SamplingParams
from tercet_proto.keys import SHORT_KEY_BYTES, page_keys, root_key

REVISION = ModelRevision("owner/model", None)


def short_keys(tokens, tenant="default"):
    return b"".join(key[:SHORT_KEY_BYTES] for key in page_keys(root_key(b"a", tenant), tokens))


def worker(role, *, fingerprint=b"a", revision=REVISION, max_tokens=8192, flex_tokens=0, holds=0, **state):
    served = ServedModel(revision, fingerprint, max_tokens, max_flex_tokens=flex_tokens)
    made = WorkerState(role, "", "", {"m": served}, 64, **state)
    made.prefix_index.report(short_keys([1] * holds), b"")
    return made


def request(prompt, max_tokens=8, tenant="default", **fields):
    prompt = [1] * prompt if isinstance(prompt, int) else prompt
    return EngineRequest("m", REVISION, tenant, prompt, SamplingParams(seed=0), max_tokens, **fields)


def routed(asked, workers, generated=0, **options):
    return route(RoutingQuery(asked, [2] * generated, **options), workers)


def reserved(asked, workers):
    return Reservation(routed(asked, workers), RoutingQuery(asked), workers)


@pytest.mark.parametrize(("length", "handed_off"), [(1, 0), (64, 0), (65, 64), (96, 64), (97, 96)])
def test_prefill_gets_the_full_pages_before_the_last_position(length, handed_off):
    prefill, decode = worker("prefill"), worker("decode")
    found = routed(request(length), [prefill, decode])
    assert found == Route(decode, prefill, None, handed_off) if handed_off else found.prefill is None


def test_only_long_prompts_wait_for_prefill():
    workers = [worker("prefill", inflight=InflightLoad(tokens=64)), worker("decode")]
    assert routed(request(65), workers) is UnschedulableReason.NO_ROOM
    assert routed(request(64), workers).prompt_worker is workers[1]


@pytest.mark.parametrize("unfit", [{"fingerprint": b"b"}, {"max_tokens": 64}])
def test_decode_works_alone_without_a_fit_partner(unfit):
    decode = worker("decode")
    assert routed(request(100), [worker("prefill", **unfit), decode]).prompt_worker is decode


def test_a_pair_with_room_beats_a_better_decode_worker_whose_partner_is_busy():
    old = [worker("prefill", inflight=InflightLoad(tokens=64)), worker("decode")]
    new = [
        worker("prefill", fingerprint=b"b"),
        worker("decode", fingerprint=b"b", inflight=InflightLoad(sequences=3)),
    ]
    assert routed(request(70), old + new) == Route(new[1], new[0], None, 64)


def test_tokens_never_go_to_a_model_with_another_tokenizer():
    assert (
        routed(request(4), [worker("decode", revision=ModelRevision("owner/model", "v2"))])
        is UnschedulableReason.NO_WORKER
    )


@pytest.mark.parametrize(
    "load",
    [
        {"inflight": InflightLoad(sequences=1)},
        {"reported_sequences": 1},
        {"reported_tokens": 100},
        {"used_page_share": 0.9},
        {"absent_models": ["m"]},
        {"last_picked": 1},
    ],
)
def test_the_less_loaded_decode_worker_wins(load):
    workers = [worker("decode", **load), worker("decode")]
    assert routed(request(4), workers).decode is workers[1]


def test_a_request_goes_where_it_fits():
    small, large = (
        worker("decode", max_tokens=64, flex_tokens=99),
        worker("decode", inflight=InflightLoad(sequences=9)),
    )
    assert routed(request(56), [small, large]).decode is small
    assert routed(request(57), [small, large]).decode is large
    assert routed(request(57), [small]) is UnschedulableReason.TOO_LONG
    assert routed(request(91, flex=True), [small]).decode is small
    assert routed(request(92, flex=True), [small]) is UnschedulableReason.TOO_LONG
    assert routed(request(57, None), [small], 7, avoid=large) is UnschedulableReason.NO_WORKER


def test_the_worker_with_the_pages_is_preferred_and_the_one_that_failed_is_a_last_resort():
    prefill, idle, busy = (
        worker("prefill"),
        worker("decode"),
        worker("decode", inflight=InflightLoad(sequences=5)),
    )
    assert routed(request(70), [prefill, idle, busy], prefer=busy) == Route(busy)
    assert routed(request(4), [idle, busy], avoid=idle).decode is busy
    assert routed(request(4), [idle], avoid=idle).decode is idle


@pytest.mark.parametrize(("least", "gap"), [(0, 2), (4, 2), (40, 10)])
def test_a_warm_worker_wins_up_to_a_gap_in_load_and_then_serves_as_kv_source(least, gap):
    cold, warm = worker("decode", reported_sequences=least), worker("decode", holds=960)
    warm.reported_sequences = least + gap
    assert routed(request(1000), [cold, warm]) == Route(warm, tokens=32)
    warm.reported_sequences += 1
    assert routed(request(1000), [cold, warm]) == Route(cold, None, KvSource(warm, 30), 32)


@pytest.mark.parametrize("prefill_tokens", [0, 10_000])
def test_a_shared_prefix_spreads_however_busy_prefill_is(prefill_tokens):
    warm, cold = worker("decode", holds=960), worker("decode")
    workers = [worker("prefill", inflight=InflightLoad(tokens=prefill_tokens)), warm, cold]
    routes = [reserved(request([1] * 960 + [number] * 40), workers).route for number in range(2, 42)]
    assert cold.inflight.sequences >= 15
    assert all(it.prefill and it.tokens == 32 for it in routes if it.decode is cold)
    assert routed(request([1] * 960 + [0] * 400), workers) is UnschedulableReason.NO_ROOM


def test_a_worker_with_the_model_wins_up_to_the_same_gap():
    without, holder = worker("decode", absent_models=["m"]), worker("decode", reported_sequences=2)
    assert routed(request(4), [without, holder]).decode is holder
    holder.reported_sequences = 3
    assert routed(request(4), [without, holder]).decode is without


def test_only_this_tenants_leading_pages_count():
    other, warm = worker("decode"), worker("decode", holds=960, reported_sequences=1)
    assert routed(request(1000, tenant="another"), [other, warm]) == Route(other, tokens=992)
    warm.prefix_index.report(b"odd", short_keys([1] * 32))
    assert routed(request(1000), [other, warm]) == Route(other, tokens=992)


def test_prefill_is_told_to_fetch_the_context_of_a_long_turn_and_is_spared_a_short_one():
    prefill, decode = worker("prefill", holds=320), worker("decode", holds=640)
    assert routed(request(640 + 256), [prefill, decode]).prompt_worker is decode
    assert routed(request(640 + 257), [prefill, decode]) == Route(decode, prefill, KvSource(decode, 20), 256)


@pytest.mark.parametrize("seed", range(3))
def test_decode_is_never_left_more_than_512_tokens_that_it_has_not_reported(seed):
    chance = random.Random(seed)
    for _ in range(100):
        held = [chance.randrange(100) * 32 for _ in range(3)]
        workers = [
            worker(role, holds=n) for role, n in zip(("decode", "decode", "prefill"), held, strict=True)
        ]
        asked = request(chance.randrange(1, 4000), flex=chance.random() < 0.5)
        for _ in range(3):
            if isinstance(found := routed(asked, workers), Route):
                assert found.prefill or len(asked.prompt) - held[workers.index(found.decode)] <= 512
                reserved(asked, workers)


def test_a_prompt_that_is_being_read_draws_its_twin_and_leaves_no_trace():
    prefills = [worker("prefill"), worker("prefill")]
    for prefill in prefills:
        prefill.room_tokens = 10_000
    workers = [*prefills, worker("decode")]
    first, second = reserved(request(1000), workers), reserved(request(1000), workers)
    assert first.route.prefill is second.route.prefill
    first.release()
    second.release()
    assert [(len(it.prefix_index), it.inflight) for it in workers] == [(0, InflightLoad())] * 3


@pytest.mark.parametrize("capabilities", [WorkerCapabilities(), VLLM])
def test_a_shared_system_prompt_makes_no_hot_spot_and_conversations_stay_put(capabilities):
    workers = [worker("decode", capabilities=capabilities) for _ in range(4)]
    chance, homes = random.Random(0), {}
    histories = {number: [1] * 512 for number in range(80)}
    moves = Counter()
    for _ in range(4):
        for number, history in histories.items():
            history += chance.choices(range(9999), k=256)
            reservation = reserved(request(history), workers)
            reservation.route.decode.prefix_index.report(short_keys(history), b"")
            reservation.release()
            moves[homes.setdefault(number, reservation.route.decode) is not reservation.route.decode] += 1
            homes[number] = reservation.route.decode
    assert all(15 <= count <= 25 for count in Counter(homes.values()).values())
    assert moves[True] <= 0.05 * moves.total()


def test_vllm_is_followed_by_what_it_was_sent_until_that_must_have_left_its_cache():
    workers = [worker("decode", capabilities=VLLM) for _ in range(2)]
    for it in workers:
        it.prefix_index.capacity = 40
    (first := reserved(request(1000), workers)).release()
    home = first.route.decode
    home.reported_sequences = 1
    assert routed(request(1100), workers) == Route(home, tokens=96)
    reserved(request([3] * 1400), [home]).release()
    assert routed(request(1100), workers).decode is not home


def test_flex_work_takes_no_room_from_interactive_work_and_waits_for_its_own():
    workers, flex = [worker("prefill"), worker("decode")], request(500, flex=True)
    reservations = [reserved(replace(flex, prompt=[number] * 500), workers) for number in range(8)]
    assert routed(flex, workers) is UnschedulableReason.NO_ROOM
    assert routed(request([9] * 500), workers) == Route(workers[1], workers[0], None, 480)
    reservations[0].on_prefill_done()
    assert routed(flex, workers).prefill is workers[0]


@pytest.mark.parametrize("pressure", [{"used_page_share": 0.6}, {"reported_waiting": 1}])
def test_vllm_gets_more_flex_work_only_while_it_has_room_to_spare(pressure):
    workers, flex = [worker("decode", capabilities=VLLM, **pressure)], request(4, flex=True)
    reserved(flex, workers).on_prefill_done()
    assert routed(flex, workers) is UnschedulableReason.NO_ROOM


def test_workers_pair_only_if_they_share_a_kv_transport():
    decode, both = worker("decode"), WorkerCapabilities(kv_transports=frozenset({"pages", "nixl"}))
    assert routed(request(100), [worker("prefill", capabilities=VLLM), decode]).prefill is None
    prefill = worker("prefill", capabilities=both)
    assert routed(request(100), [prefill, decode]).prefill is prefill
