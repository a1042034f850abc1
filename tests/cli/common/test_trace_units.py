"""Traces that do not state their units, and BurstGPT's columns."""

import json
import random
from itertools import accumulate

import pytest

from tercet.common.arguments import UsageError
from tercet.common.traces.reader import read_trace

UNITS = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
OLD_COLUMNS = "Timestamp,Model,Request tokens,Response tokens,Total tokens,Log Type"
NEW_COLUMNS = OLD_COLUMNS.replace("Model", "Session ID,Elapsed time,Model")


@pytest.fixture
def read(tmp_path):
    def run(lines, *limit, **units):
        (tmp_path / "trace").write_text(
            "\n".join(it if isinstance(it, str) else json.dumps(it) for it in lines)
        )
        return read_trace(tmp_path / "trace", *limit, **units)

    return run


def arrivals(rate, count=60):
    chance = random.Random(count)
    gaps = [chance.expovariate(1) for _ in range(count - 1)]
    return [round(it * (count - 1) / sum(gaps) / rate, 3) for it in accumulate(gaps, initial=0)]


def rows(times, block=512, *, partial=True, shared=2):
    """The prompts' first `shared` blocks are the same."""
    chance = random.Random(block)
    for index, time in enumerate(times):
        length = chance.randint(3 * block, 40 * block)
        count = -(-length // block) if partial else length // block
        ids = [n if n < shared else 100 * (index + 1) + n for n in range(count)]
        yield {"timestamp": time, "input_length": length, "output_length": 30, "hash_ids": ids}


@pytest.mark.parametrize("rate", [0.3, 2, 25])
@pytest.mark.parametrize("start", [0, 1_760_000_000])
@pytest.mark.parametrize(("unit", "whole"), [("s", False), ("ms", False), *((it, True) for it in UNITS)])
def test_any_unit_of_time_gives_the_same_rate(read, rate, start, unit, whole):
    times = [(start + it) * UNITS[unit] for it in arrivals(rate, 101)]
    trace = read(rows(map(round, times) if whole else times))
    if (unit, start, rate) == ("us", 0, 25):  # In milliseconds, that is an ordinary rate too.
        assert "--time-unit ms or us" in trace.warnings[0]
    else:
        assert trace.rate == pytest.approx(rate, rel=0.01)
    assert ("since 1970" in trace.notes[0]) == bool(start)


@pytest.mark.parametrize("seed", range(60))
def test_a_wrong_unit_is_never_taken_in_silence_and_the_option_overrides_it(read, seed):
    chance = random.Random(seed)
    rate, unit = 10 ** chance.uniform(-2.2, 1.6), chance.choice(list(UNITS))
    times = [it * UNITS[unit] for it in arrivals(rate, chance.choice([20, 300]))]
    lines = list(rows(times if chance.random() < 0.5 else map(round, times), chance.choice([16, 512])))
    guessed, told = read(lines), read(lines, time_unit=unit)
    assert told.rate == pytest.approx(rate, rel=0.5) and not told.warnings
    assert guessed.rate == told.rate or unit in guessed.warnings[0].partition("--time-unit")[2].split()


@pytest.mark.parametrize(
    ("block", "whole", "count", "days"),
    [
        *((block, False, *size) for block in (16, 512) for size in [(40, 1), (3000, 8), (3000, 120)]),
        *((16, whole, 10_000, 10) for whole in (True, False)),
    ],
)
def test_a_long_or_sparse_trace_in_seconds_is_not_sped_up_in_silence(read, block, whole, count, days):
    times = arrivals(rate := count / days / 86_400, count)
    trace = read(rows(map(round, times) if whole else times, block))
    assert trace.rate == pytest.approx(rate, rel=0.01) or trace.warnings[0].endswith(" or s")


@pytest.mark.parametrize(("rate", "count", "warned"), [(0.1, 50, 0), (3, 50, 0), (7, 5000, 0), (100, 200, 1)])
def test_mooncakes_own_form_is_read_in_milliseconds(read, rate, count, warned):
    trace = read(rows(round(1000 * it) for it in arrivals(rate, count)))
    assert trace.rate == pytest.approx(rate, rel=0.001) and len(trace.warnings) == warned


@pytest.mark.parametrize("partial", [True, False])
@pytest.mark.parametrize("block", [1, 16, 48, 64, 100, 256, 512, 1000, 2048])
def test_the_block_size_follows_from_the_counts_of_ids(read, block, partial):
    lines = list(rows(range(0, 30_000, 500), block, partial=partial))
    share = 2 * block * (len(lines) - 1) / sum(it["input_length"] for it in lines)
    trace = read(lines)
    assert (trace.block_tokens, trace.shared_share, trace.warnings) == (block, pytest.approx(share), ())
    assert f"blocks of {block:,} tokens" in trace.notes[0] and f"{share:.0%} of prompt" in trace.notes[0]


def test_ids_that_fit_no_size_get_a_warning_or_are_refused_until_it_is_given(read):
    lines = list(rows(range(0, 30_000, 500), 16))
    only_prefixes = [it | {"input_length": it["input_length"] * 32, "hash_ids": [0, 1]} for it in lines]
    assert "--block-tokens" in read(only_prefixes).warnings[0]
    too_many = [it | {"hash_ids": list(range(3))} for it in lines]
    with pytest.raises(UsageError, match=r"no block size explains.*--block-tokens"):
        read(too_many)
    trace = read(too_many, block_tokens=16)
    assert (trace.block_tokens, trace.warnings) == (16, ())


def test_an_id_that_comes_again_after_other_blocks_is_no_shared_prefix(read):
    prompts = [[1, 2, 3], [4, 5, 5], [1, 5, 3], [1, 5, 3]]
    lines = [
        {"timestamp": 500 * n, "input_length": 48, "output_length": 1, "hash_ids": ids}
        for n, ids in enumerate(prompts)
    ]
    assert read(lines).shared_share == (1 + 3) / 12


def burst(columns, times, delimiter=","):
    yield columns.replace(",", delimiter)
    for index, time in enumerate(times):
        session, output = ["", "4"] * ("Session" in columns), 0 if index == 1 else 20 + index
        yield delimiter.join(map(str, [time, *session, "GPT-4", 300 + index, output, 0, "API log"]))


@pytest.mark.parametrize("columns", [OLD_COLUMNS, NEW_COLUMNS])
@pytest.mark.parametrize(
    ("times", "delimiter"),
    [
        ([5, 6, 45, 118], ","),
        ([19000005.0, 19000006.0, 19000045.0, 19000118.0], ","),
        (["9.95E+02", "996", "1.035E+03", "1.108e3"], ","),
        ([f"{1_760_000_000 + it:.18e}" for it in (5, 6, 45, 118)], ","),
        (["5,5", "6", "45,5", "118,500"], ";"),
        (["1.000.005", "1.000.006", "1.000.045", "1.000.118"], ";"),
        (["1 005", "1 006", "1 045", "1 118"], "\t"),
    ],
)
def test_burstgpt_is_read_in_seconds_without_its_failed_requests(read, columns, times, delimiter):
    trace = read(burst(columns, times, delimiter))
    read_back = [(it.arrival, it.prompt_tokens, it.output_tokens) for it in trace.entries]
    assert read_back == [(0, 300, 20), (40, 302, 22), (113, 303, 23)] and not trace.warnings
    assert "BurstGPT's CSV, with timestamps in seconds" in trace.notes[0]
    assert "1 with 0 response tokens" in trace.notes[1]


def test_burstgpt_that_is_unclear_or_empty_says_so(read):
    with pytest.raises(
        UsageError, match=r"trace:3: Timestamp is '1\.006', which may or may not have decimals"
    ):
        read(burst(OLD_COLUMNS, [995, "1.006"], ";"))
    with pytest.raises(UsageError, match=r"trace:2: Timestamp is '1\.7E\+12'"):
        read(burst(OLD_COLUMNS, ["1.7E+12"]))
    with pytest.raises(UsageError, match="only failed requests"):
        read([OLD_COLUMNS, "3,GPT-4,5,0,5,API log"])
    with pytest.raises(UsageError, match="lacks the column Response tokens"):
        read([OLD_COLUMNS.replace("Response", "Reply")])
    assert "--time-unit s or ms" in read(burst(OLD_COLUMNS, range(0, 9000, 500))).warnings[0]


def test_azures_columns_take_numbers_from_0_only_with_a_unit(read):
    lines = ["TIMESTAMP,ContextTokens,GeneratedTokens", "45422.5,1,1", "45425,1,1"]
    with pytest.raises(UsageError, match=r"trace:2: TIMESTAMP is '45422\.5'.*--time-unit"):
        read(lines)
    assert read(lines, time_unit="s").entries[1].arrival == 2.5


def test_a_limit_takes_the_earliest_requests_whatever_the_order_of_rows(read):
    lines = list(rows(arrivals(2), 16))
    trace = read(random.Random(0).sample(lines, len(lines)), 3)
    assert trace.entries == read(lines).entries[:3] and "first 3 of its 60 requests" in trace.notes[1]
