"""Trace files as people save them, and traces fitted to a context."""

import random
import re
from datetime import datetime, timedelta

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tercet.bench.workloads import trace_requests
from tercet.common.arguments import UsageError
from tercet.common.traces.reader import read_trace
from tercet.common.traces.trace import TraceEntry, TrafficTrace

HEADER = "TIMESTAMP,ContextTokens,GeneratedTokens\n"
FIRST, SECOND = "2024-05-10 23:59:59.2500000,1200,7\n", "2024-05-11 00:00:01.7500000,30,400\n"
AZURE = HEADER + FIRST + SECOND
MOONCAKE = (
    '{"timestamp": 500, "input_length": 1200, "output_length": 7, "hash_ids": [4, 5, 6]}\n'
    '{"timestamp": 3000, "input_length": 30, "output_length": 400, "hash_ids": [7]}\n'
)


def read(tmp_path, text, encoding="utf-8", limit=None):
    (tmp_path / "trace").write_bytes(text.encode(encoding))
    return read_trace(tmp_path / "trace", limit)


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\r"), ("utf-8-sig", "\r\n"), ("utf-16", "\n")])
@pytest.mark.parametrize(
    "text",
    [
        AZURE,
        AZURE.replace(",", ";").replace(".", ",").replace("1200", "1.200"),
        AZURE.replace(",", "\t").replace("1200", "1200.0").rstrip(),
        AZURE.replace(",", ", ").lower().replace("1200", '"1,200"'),
        AZURE.replace("0,", "0+00:00,", 1).replace("-05-11 ", "/05/11 "),
        f"Friday's traffic,,\n\n{HEADER}{SECOND},,\n# joined\n{HEADER}{FIRST}",
        "".join(f"x,{line}\n" for line in AZURE.splitlines()),
        AZURE.replace("1200", "1.2E+03"),
        AZURE.replace("1200", '"1200" '),
        *(
            HEADER.replace("\n", ",Note\n") + (FIRST + SECOND).replace("\n", f",{note}\n")
            for note in ('"two\nlines"', '"a\n\nb\n"', '"a\n# b"', '"open', '"', '"hi" he said')
        ),
        MOONCAKE,
        MOONCAKE.replace("4, 5", '4.0, "5"'),
        "\n" + MOONCAKE.replace("\n", " \n\n").replace("1200", "1200.0"),
    ],
)
def test_files_read_as_the_clean_one_does(tmp_path, text, encoding, newline):
    entries = read(tmp_path, text.replace("\n", newline), encoding).entries
    assert [(it.arrival, it.prompt_tokens, it.output_tokens) for it in entries] == [
        (0, 1200, 7),
        (2.5, 30, 400),
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (HEADER, "has no requests"),
        (AZURE.replace("Generated", "Output"), "trace:1: the header lacks the column GeneratedTokens"),
        ("a,b,c\n1,2,3\n", "expected a CSV header with TIMESTAMP"),
        (
            AZURE + "\n01/02/2024 10:00,1,1\n",
            "trace:5: TIMESTAMP is '01/02/2024 10:00', where either the day",
        ),
        (
            HEADER + "13/02/24 1:00,1,1\n02/13/24 1:00,1,1\n",
            "trace:3: TIMESTAMP is '02/13/24 1:00', but line 2",
        ),
        *(
            (AZURE + f"{when},1,1\n", f"trace:4: TIMESTAMP is '{when}', which is not a date")
            for when in (
                "15:46.7",
                "#DIV/0!",
                "#N/A",
                "#NAME?",
                "########",
                "2024-05-11",
                "45422.5",
                "2024/13/05 10:00",
                "May 2024 10:00",
                "31/31/24 1:00",
            )
        ),
        (AZURE.replace("1200", "1,200"), "trace:2: the row has 4 cells, but the header has 3"),
        (HEADER + "240513 23:59,1,1\n240514 00:01,1,1\n", "which is not a date"),
        (HEADER + "12-31 23:59,1,1\n01-01 00:01,1,1\n", "which is not a date"),
        (HEADER + "Sun 03/03/2024 23:59,1,1\nMon 04/03/2024 00:01,1,1\n", "where either the day"),
        (AZURE.replace(",400", ",-4"), "trace:3: GeneratedTokens is '-4'"),
        (AZURE.replace(",30,", ",,"), "trace:3: ContextTokens is ''"),
        (MOONCAKE[:-9], "trace:2: not a JSON object"),
        (MOONCAKE.replace("input_", "in_"), "trace:1: input_length is missing"),
        (MOONCAKE.replace("3000", "NaN"), "trace:2: timestamp is 'nan'"),
        (MOONCAKE.replace("1200", "1.234"), "trace:1: input_length is '1.234'"),
        (MOONCAKE.replace("[7]", "[[7]]"), "trace:2: hash_ids must be"),
        pytest.param("a" * (2 << 20), "trace:1: the line is longer", id="long"),
    ],
)
def test_mistakes_name_their_line(tmp_path, text, message):
    with pytest.raises(UsageError, match=re.escape(message)):
        read(tmp_path, text)


@pytest.mark.parametrize(
    "form",
    [
        "%d/%m/%Y %H:%M:%S.%f",
        "%m/%d/%y %I:%M:%S.%f %p",
        "%d.%m.%Y %H:%M:%S,%f",
        "%d-%b-%Y %H:%M:%S.%f UTC",
        "%B %d, %Y %H:%M:%S.%f",
        "%Y.%m.%dT%H:%M:%S.%fZ",
        "%d-%b-%Y %H:%M:%S.%f-05:00",
        "%d/%m/%Y:%H:%M:%S.%f +0000",
        "%Y. %m. %d. %H:%M:%S.%f",
        "%s.%f",
    ],
)
@pytest.mark.parametrize("start", ["2024-05-13 23:59:59.25+00:00", "2024-05-10 11:59:59.25+00:00"])
def test_dates_in_any_spelling_give_the_same_gaps(tmp_path, form, start):
    moments = [datetime.fromisoformat(start) + timedelta(seconds=gap) for gap in (0, 2.5)]
    rows = "".join(f'"{moment:{form}}",1,1\n' for moment in moments)
    assert [it.arrival for it in read(tmp_path, HEADER + rows).entries] == [0, 2.5]


@pytest.mark.parametrize("form", ["%d.%m.%y %H:%M", "%m/%d/%y %H:%M", "%Y-%m-%d %H:%M:%S.%f-05:00"])
def test_a_trace_may_span_a_year(tmp_path, form):
    days = range(0, 400, 10)
    rows = "".join(f"{datetime(2023, 5, 14) + timedelta(day):{form}},1,1\n" for day in days)
    assert [it.arrival / 86_400 for it in read(tmp_path, HEADER + rows).entries] == list(days)


def test_damage_beyond_a_limit_is_only_a_warning(tmp_path):
    trace = read(tmp_path, MOONCAKE + "damaged", limit=2)
    assert trace.rate == 1 / 2.5 and [it.arrival for it in trace_requests(trace, 0, speed=5)] == [0, 0.5]
    assert "trace:3: not a JSON object" in trace.warnings[0]


def in_common(one, other):
    pairs = zip(one.prompt, other.prompt, strict=True)
    return next((i for i, (a, b) in enumerate(pairs) if a != b), len(one.prompt))


@settings(max_examples=50, derandomize=True, deadline=None, database=None)
@given(st.integers(0, 5), st.integers(1, 1500), st.integers(1, 1500), st.integers(2, 5000))
def test_fitting_keeps_shared_prefixes_in_proportion(shared, tail, output, context):
    entries = [TraceEntry(i, 512 * shared + tail, output, (*range(shared), 100 + i)) for i in range(2)]
    trace = TrafficTrace(entries).fitted(context)
    one, other = trace_requests(trace, "seed")
    assert one.output_tokens >= 1 and 1 <= len(one.prompt) <= context - one.output_tokens
    assert in_common(one, other) == pytest.approx(512 * shared * trace.scale, abs=2)
    assert in_common(one, next(trace_requests(trace, "another"))) <= 1


def test_the_heaviest_requests_are_those_with_the_most_that_no_cache_holds():
    entries = [
        TraceEntry(0, 1024, 1, (1, 2)),
        TraceEntry(1, 1100, 2, (1, 2, 3)),
        TraceEntry(2, 600, 3, (4, 2)),
    ]
    assert TrafficTrace(entries).heaviest(2) == [TraceEntry(0, 600, 3), TraceEntry(0, 1024, 1)]


def test_one_outlier_is_cut_and_does_not_shrink_the_rest():
    trace = TrafficTrace([TraceEntry(0, 100, 10)] * 199 + [TraceEntry(1, 9000, 9000)]).fitted(200)
    assert (trace.scale, trace.clipped, trace.entries[-1]) == (1, 1, TraceEntry(1, 100, 100))


PIECES = [
    b"",
    b"\n",
    b",",
    b'"',
    b"\0",
    b"\xff\xfe",
    b"-",
    b"1e999",
    b"nan",
    b"9" * 400,
    b"[" * 2000,
    b"null",
]
PIECES += [b"0001-01-01T00:00+23:00", b"\xd9\xa3", b"\xc2\xb2", b"{}", b"true", b"."]


@settings(derandomize=True, deadline=None, max_examples=600, database=None)
@given(
    st.sampled_from([AZURE, MOONCAKE]),
    st.lists(
        st.tuples(st.integers(0, len(MOONCAKE)), st.integers(0, 30), st.sampled_from(PIECES)), max_size=3
    ),
)
def test_a_damaged_trace_is_read_or_refused_by_name(tmp_path_factory, text, edits):
    data, file = bytearray(text.encode()), tmp_path_factory.getbasetemp() / "damaged-trace"
    for at, length, piece in edits:
        data[at : at + length] = piece
    file.write_bytes(data)
    try:
        entries = read_trace(file).entries
    except UsageError as error:
        assert str(file) in str(error)
    else:
        assert all(0 <= it.arrival < 1e14 and min(it.prompt_tokens, it.output_tokens) >= 1 for it in entries)


@pytest.mark.parametrize(
    "form", ["%y-%m-%d %H:%M", "%y-%m-%dT%H:%M", "%y/%m/%d %H:%M", "%y-%b-%d %H:%M", "%y %b %d %H:%M"]
)
@pytest.mark.parametrize("seed", range(3))
def test_a_short_year_written_first_is_never_misread(tmp_path, form, seed):
    chance = random.Random(seed)
    for _ in range(40):
        first = datetime(2020, 1, 1) + timedelta(minutes=chance.randrange(4_000_000))
        gap = timedelta(minutes=chance.randrange(1, 3000))
        text = HEADER + "".join(f"{it.strftime(form)},1,1\n" for it in (first, first + gap))
        try:
            trace = read(tmp_path, text)
        except UsageError as error:
            assert "write the year first" in str(error)
        else:
            assert trace.entries[-1].arrival == gap.total_seconds()


@pytest.mark.parametrize("layout", ["{} %H:%M", "%H:%M {}", "%a {} %I:%M %p"])
@pytest.mark.parametrize("separator", ["-", "/", ". ", " "])
@pytest.mark.parametrize(
    "order", ["dmy", "dmY", "mdy", "mdY", "ymd", "Ymd", "ydm", "Ydm", "dby", "ybd", "Ybd"]
)
def test_dates_in_any_order_are_read_rightly_or_refused(tmp_path, order, separator, layout):
    """Each trace has a day past the 12th. Without one, 2024-10-05 can only be the 5th of October."""
    form, chance = layout.format(separator.join(f"%{it}" for it in order)), random.Random(order)
    for _ in range(12):
        first = datetime(chance.randrange(2019, 2033), chance.randint(1, 12), chance.choice([12, 27]), 23, 30)
        hours = range(0, chance.choice([2, 30, 120]), chance.choice([1, 7]))
        text = HEADER + "".join(f"{first + timedelta(hours=it):{form}},1,1\n" for it in [*hours, 121])
        try:
            trace = read(tmp_path, text)
        except UsageError as error:
            assert "write the year first" in str(error)
            assert order[0] == "y" or order == "Ydm"
        else:
            assert [it.arrival / 3600 for it in trace.entries] == [*hours, 121]


@pytest.mark.parametrize(
    "form",
    [
        "%Y/%m/%d %H:%M",
        "%Y-%m-%d %H:%M:%S UTC",
        "%Y-%m-%d %-H:%M:%S",
        "%b %d %H:%M:%S",
        "%d-%b-%y %H:%M",
        "%H:%M +0000 %b %d %Y",
        "%H:%M:%S,25 %b %d %Y",
    ],
)
@pytest.mark.parametrize("days", [14, 24, 31, 62])
def test_sparse_traces_with_plain_dates_are_read(tmp_path, form, days):
    moments = datetime(2024, 5, 10, 9), datetime(2024, 5, 10, 10) + timedelta(days)
    trace = read(tmp_path, HEADER + "".join(f'"{it:{form}}",1,1\n' for it in moments))
    assert trace.entries[-1].arrival == days * 86_400 + 3600


@pytest.mark.parametrize(("day", "next_day"), [("Dec 31", "Jan 01"), ("Feb 28", "Mar 01")])
def test_dates_with_no_year_are_refused_only_where_the_year_matters(tmp_path, day, next_day):
    with pytest.raises(UsageError, match="has no year"):
        read(tmp_path, f"{HEADER}{day} 23:59:00,1,1\n{next_day} 00:01:00,1,1\n")
    assert read(tmp_path, f"{HEADER}{day} 23:57:00,1,1\n{day} 23:59:00,1,1\n").entries[-1].arrival == 120


@pytest.mark.parametrize("dated", ["2024-05-13", "13/05/2024", "05/13/24", "13-May-2024", "May 13 2024"])
@pytest.mark.parametrize("yearless", ["May 14", "14 May", "Feb 29"])
@pytest.mark.parametrize("line", [2, 3])
def test_a_date_with_no_year_is_refused_among_dates_that_have_one(tmp_path, dated, yearless, line):
    days = (yearless, dated) if line == 2 else (dated, yearless)
    with pytest.raises(UsageError, match=f"trace:{line}:.*{yearless}.*has no year"):
        read(tmp_path, HEADER + "".join(f"{day} 10:00:00,1,1\n" for day in days))


def test_a_trace_with_no_year_may_cross_a_leap_day(tmp_path):
    trace = read(tmp_path, HEADER + "".join(f"{day} 10:00,1,1\n" for day in ("Feb 28", "Feb 29", "Mar 01")))
    assert [it.arrival / 86_400 for it in trace.entries] == [0, 1, 2]


@pytest.mark.parametrize("seed", range(4))
def test_a_trace_with_no_year_is_read_rightly_or_refused_in_any_season(tmp_path, seed):
    chance, accepted = random.Random(seed), 0
    for _ in range(100):
        first = datetime(2023, 1, 1, 10) + timedelta(chance.randrange(730))
        days = range(0, chance.choice([3, 40, 150]), chance.choice([1, 1, 2]))
        text = HEADER + "".join(f"{first + timedelta(it):%b %d %H:%M},1,1\n" for it in days)
        try:
            trace = read(tmp_path, text)
        except UsageError as error:
            assert "has no year" in str(error)
        else:
            assert [it.arrival / 86_400 for it in trace.entries] == [*days]
            accepted += 1
    assert accepted > 40
