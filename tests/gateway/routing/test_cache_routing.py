"""Two gateways before real workers: later turns find their pages, and flex requests get their class."""

from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import openai
import pytest

from gateway.harness import QUESTION, client_of, tokens
from support.processes import gateway, running, wait_until, worker

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")
PAGE = 737_280


@pytest.fixture(scope="module")
def pool():
    prefill = worker("prefill")
    decode = [worker("decode", hot_bytes=24 * PAGE, warm_bytes=200 * PAGE) for _ in range(2)]
    fronts = [gateway([prefill], decode, tenant_header="x-team", flex_tenants=["night"]) for _ in range(2)]
    with running(prefill, *decode, *fronts):
        yield SimpleNamespace(prefill=prefill, decode=decode, fronts=fronts)


def ask(front, prompt, team="day", max_tokens=4, **fields):
    return client_of(front).completions.create(
        model="smol",
        prompt=prompt,
        max_tokens=max_tokens,
        temperature=0,
        extra_headers={"x-team": team},
        extra_body={"ignore_eos": True, **fields},
    )


def cached(reply):
    return reply.usage.prompt_tokens_details.cached_tokens


def computed(process):
    return process.metric("tercet_worker_tokens_total", kind="computed")


def wait_until_all_is_told(pool):
    def told():
        return len({front.metric("tercet_gateway_known_pages") for front in pool.fronts}) == 1

    wait_until(told, "the gateways to agree")


def test_a_turn_through_either_gateway_finds_its_worker_and_skips_prefill(pool):
    for salt in range(3):
        ask(pool.fronts[0], tokens(200, salt))
        wait_until_all_is_told(pool)
        before = computed(pool.prefill)
        later = ask(pool.fronts[1], tokens(300, salt))
        assert (cached(later), later.timings["transferred_tokens"], computed(pool.prefill)) == (
            192,
            0,
            before,
        )
    assert cached(ask(pool.fronts[1], tokens(300, 0), team="another")) == 0


def test_prefill_does_not_read_the_earlier_answer_again(pool):
    first = ask(pool.fronts[0], tokens(96, 10), max_tokens=70, logit_bias={"300": 100})
    assert first.usage.completion_tokens == 70
    before = computed(pool.prefill)
    later = ask(pool.fronts[0], [*tokens(96, 10), *[300] * 70, *tokens(400, 11)])
    assert (cached(later), computed(pool.prefill) - before) == (160, 544 - 160)
    assert pool.prefill.metric("tercet_kv_read_pages_total", tier="peer") >= 2


def test_a_burst_on_one_prefix_spreads_and_reads_it_once(pool):
    prefix = tokens(160, 20)
    ask(pool.fronts[0], [*prefix, 5])
    before = [process.metric("tercet_worker_tokens_total", kind="sampled") for process in pool.decode]
    with ThreadPoolExecutor(8) as threads:
        replies = list(threads.map(lambda n: ask(pool.fronts[0], [*prefix, n], max_tokens=60), range(8)))
    assert [cached(reply) for reply in replies] == [160] * 8
    for process, earlier in zip(pool.decode, before, strict=True):
        assert process.metric("tercet_worker_tokens_total", kind="sampled") > earlier


@pytest.mark.parametrize(
    ("team", "asked", "given"),
    [
        ("day", None, None),
        ("day", "flex", "flex"),
        ("day", "priority", "default"),
        ("night", None, "flex"),
        ("night", "auto", "flex"),
        ("night", "default", "default"),
    ],
)
def test_the_class_is_the_requests_or_else_its_tenants_and_flex_has_no_slo(pool, team, asked, given):
    def counts():
        flex = sum(process.metric("tercet_worker_flex_tokens_total") for process in pool.decode)
        timed = pool.fronts[0].metric("gen_ai_server_time_to_first_token_seconds_count")
        return flex, timed, pool.fronts[0].metric("tercet_gateway_tokens_total", kind="output")

    before = counts()
    reply = client_of(pool.fronts[0]).chat.completions.create(
        model="smol", messages=QUESTION, max_tokens=2, service_tier=asked, extra_headers={"x-team": team}
    )
    assert reply.service_tier == given
    grown = [now > then for now, then in zip(counts(), before, strict=True)]
    assert grown == [given == "flex", given != "flex", True]


def test_an_unknown_class_is_refused(pool):
    with pytest.raises(openai.BadRequestError, match=r"service_tier.*'flex'"):
        ask(pool.fronts[0], "a", service_tier="felx")


def test_a_context_beyond_the_hot_tier_is_for_flex_only(pool):
    with pytest.raises(openai.BadRequestError, match=r"768 tokens.*would fit with service_tier"):
        ask(pool.fronts[0], tokens(900, 30))
    reply = ask(pool.fronts[0], tokens(900, 30), service_tier="flex")
    assert (reply.usage.completion_tokens, reply.timings["transferred_tokens"]) == (4, 896)
    with pytest.raises(openai.BadRequestError, match=r"6400 tokens(?!.*would fit)"):
        ask(pool.fronts[0], tokens(6400, 30), service_tier="flex")
