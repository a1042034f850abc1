"""The parts with no I/O: reading a stream, the summary, arrivals and the search."""

import json
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tercet.bench.goodput import GoodputSearch, has_missed, misses_allowed
from tercet.bench.request import RequestRecord
from tercet.bench.stream import CompletionStreamParser, StreamError
from tercet.bench.summary import summarize
from tercet.bench.workloads import poisson, uniform_requests
from tercet.common.arguments import LatencySlo

quick = settings(max_examples=50, derandomize=True, deadline=None, database=None)


def finished(arrival, chunks, tokens=None):
    tokens = tokens or len(chunks)
    ends = {"last_token": chunks[-1], "ended": chunks[-1]}
    return RequestRecord(arrival, tokens, chunks=chunks, output_tokens=tokens, has_usage=True, **ends)


@quick
@given(st.lists(st.text(max_size=4), min_size=1), st.sampled_from(["\n", "\r\n", "\r"]), st.integers(1, 90))
def test_a_stream_reads_the_same_however_it_is_framed_or_split(texts, newline, size):
    events = [{"choices": [{"delta": delta}]} for delta in [{"role": "x"}, *({"content": t} for t in texts)]]
    events += [{"choices": [{"finish_reason": "stop"}]}, {"choices": [], "usage": {"completion_tokens": 99}}]
    lines = [json.dumps(it, ensure_ascii=False, indent=0).replace("\n", "\ndata:") for it in events]
    body = "".join(f": ping\n\nid: 1\ndata: {line}\n\n" for line in [*lines, "[DONE]"])
    data, stream = (
        body.replace("\n", newline).encode(),
        CompletionStreamParser(record := RequestRecord(0, 99)),
    )
    for start in range(0, len(data), size):
        stream.feed(data[start : start + size], start + 1)
    stream.close(len(data))
    assert (record.text, record.output_tokens, stream.done) == ("".join(texts), 99, True)
    assert len(record.chunks) == max(1, sum(map(bool, texts)))


KEYS = st.sampled_from(["choices", "delta", "text", "usage", "completion_tokens", "finish_reason", "error"])
VALUES = st.none() | st.floats() | st.text(max_size=2)


@quick
@given(st.recursive(VALUES, lambda it: st.lists(it) | st.dictionaries(KEYS, it), max_leaves=6))
def test_any_event_is_read_or_fails_the_request(event):
    stream = CompletionStreamParser(record := RequestRecord(0, 1))
    try:
        stream.feed(f"data: {json.dumps(event)}\n\ndata: [DONE]\n\n".encode(), 1)
        stream.close(1)
    except StreamError as error:
        assert str(error)
    else:
        assert record.ttft == 1


@pytest.mark.parametrize(
    "extra",
    ["event: ping\ndata: 2024-05-10 09:30:00", "event: ping", 'data: {"usage": {"completion_tokens": 0}}'],
)
def test_events_that_say_nothing_change_nothing(extra):
    stream = CompletionStreamParser(record := RequestRecord(0, 2))
    for now, data in enumerate(['{"choices": [{"text": "a"}]}'] * 2 + ["[DONE]"]):
        stream.feed(f"{extra}\n\ndata: {data}\n\n".encode(), now)
    stream.close(2)
    assert (record.chunks, record.output_tokens, record.has_usage) == ([0, 1], 2, False)


def test_an_answer_in_one_piece_has_no_tpot():
    records = [finished(0, [1, 2]), finished(0, [5], tokens=9), finished(0, [5, 5])]
    assert summarize(records).tokens_per_second_per_user == 1


def test_the_figures_of_a_known_run():
    failed = RequestRecord(0, 5, chunks=[0.1], ended=10, output_tokens=4, error="cut")
    records = [finished(0, [1, 2, 3]), finished(1, [4, 8], tokens=9), failed, RequestRecord(2, 5)]
    it = summarize(records, LatencySlo(ttft=2, tpot=1))
    assert (it.requests, it.failed, it.unfinished, it.errors) == (3, 1, 1, {"cut": 1})
    assert (it.seconds, it.tokens_per_second, it.requests_per_second) == (10, 1.2, 0.2)
    assert (it.ttft.p50, it.tpot.mean, it.gap.p50, it.gap.max) == (2, 0.75, 1, 4)
    assert (it.tokens_per_second_per_user, it.within_slo) == (1 / 0.75, 1 / 3)
    assert summarize([], LatencySlo(1, 1)).within_slo is None


@quick
@given(st.lists(st.integers(0, 20), min_size=1, max_size=6).map(sorted), st.integers(0, 20))
def test_a_running_request_is_given_up_only_if_it_will_miss(chunks, now):
    slo, whole = LatencySlo(5, 2), finished(0, chunks)
    running = RequestRecord(0, len(chunks), chunks=[time for time in chunks if time <= now])
    assert not (has_missed(running, slo, now) and whole.meets(slo))
    assert has_missed(whole, slo, now) != whole.meets(slo)


def test_a_trial_needs_nine_in_ten():
    assert [misses_allowed(count) for count in (9, 10, 19, 30, 100)] == [0, 1, 1, 3, 10]


@quick
@given(st.floats(0.01, 100), st.floats(0.01, 100), st.integers(1, 20))
def test_the_search_brackets_the_truth_within_its_trials(truth, start, trials):
    search = GoodputSearch(start, trials)
    while (rate := search.next_rate()) is not None:
        search.add(rate, rate <= truth)
    assert (search.passed or 0) <= truth < (search.failed or float("inf"))
    assert len(search.trials) == trials or search.failed <= search.passed * 1.1
    assert len(search.trials) <= trials
    assert ("no trial" in search.describe()) == (None in (search.passed, search.failed))


@quick
@given(st.integers(), st.integers(1, 30), st.floats(0.1, 100))
def test_arrivals_are_in_order_at_the_rate_with_prompts_of_their_own(seed, count, rate):
    requests = list(poisson(seed, uniform_requests(seed, count, 4, 1), count, rate))
    times = [request.arrival for request in requests]
    assert times == sorted(times) and times[0] == 0 and times[-1] == pytest.approx((count - 1) / rate)
    assert len({tuple(request.prompt) for request in requests}) == count


def test_gaps_between_arrivals_are_exponential():
    times = [it.arrival for it in poisson(1, uniform_requests(1, 2000, 1, 1), 2000, 1)]
    assert sum(b - a > 1 for a, b in pairwise(times)) / 2000 == pytest.approx(0.368, abs=0.03)
