"""Servers that fail, refuse or misbehave, and arguments that cannot be used."""

import asyncio
import re
import sys
import time
from xml.etree import ElementTree

import pytest
from aiohttp import web

from support.bench import answer, bench, bench_json, event, faulty_server, stream
from support.processes import free_port
from tercet.bench.client import BenchClient, BenchTarget
from tercet.bench.goodput import run_trial
from tercet.bench.request import BenchRequest
from tercet.bench.runner import monitor_run
from tercet.bench.senders import ScriptedTurn, run_agents, run_arrivals, run_concurrent
from tercet.bench.settings import read_servers, read_settings
from tercet.bench.summary import ClientOverhead
from tercet.common.arguments import LatencySlo, UsageError
from tercet_core.errors import TercetError

TOKENS = 20
SMALL = ("--concurrency", 1, "--requests", 2, "--output-tokens", TOKENS)


def after_warm_up(fault):
    return lambda request, body: (fault if body["max_tokens"] == TOKENS else answer)(request, body)


def refusing(status, message):
    async def refuse(*_):
        return web.json_response({"error": {"message": message}}, status=status)

    return refuse


def sending(*events):
    return lambda request, _: stream(request, *events)


async def hang(*_):
    await asyncio.Event().wait()


async def hang_up(request, _):
    response = await stream(request, event("a"))
    request.transport.close()
    return response


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (refusing(429, "slow down"), "HTTP 429: slow down"),
        (refusing(200, "busy"), "the reply is not a stream: busy"),
        (sending(event("a")), "the stream was cut off"),
        (sending(event("a"), b'data: {"choi'), "the stream was cut off"),
        (hang_up, "the stream was cut off"),
        (sending(event("a"), b'data: {"error": {"message": "oom"}}\n\ndata: [DONE]\n\n'), "error event: oom"),
        (sending(b"event: error\ndata: oom\n\n"), "error event: oom"),
        (sending(event("a", "abort")), "the answer finished with 'abort'"),
        (sending(b"data: [1]\n\n"), "not a completion chunk: [1]"),
        (sending(b"data: [DONE]\n\n"), "the answer has no tokens"),
        (sending(b"data: " + b"a" * (5 << 20)), "an event is longer than 4 MiB"),
        (hang, "timed out after 0.05 s"),
    ],
)
async def test_every_failure_has_its_cause(fault, cause):
    with faulty_server(fault) as (url, _):
        async with BenchClient(BenchTarget(url, "m"), 0.05 if fault is hang else 60) as client:
            record = await client.send(BenchRequest("a", 2))
    assert record.error == cause and not record.meets(LatencySlo(60, 60))


def test_failures_count_and_what_a_server_sends_stays_text(tmp_path):
    name = "_[red]$\\frac$ <b>:smile:\x1b[2J"
    with faulty_server(after_warm_up(refusing(500, f"[/bold] {name}")), name) as (url, _):
        result = bench(f"_={url}", *SMALL, "--chart", tmp_path / "chart.svg")
    shown = name.replace("\x1b", "\\x1b")
    assert result.exit_code == 1 and "\x1b" not in result.output
    assert f"2 failed: HTTP 500: [/bold] {shown}" in result.stdout and " 0%" in result.stdout
    assert f"_ ({shown}): no figures" in ElementTree.parse(tmp_path / "chart.svg").getroot().itertext()


def test_a_key_is_sent_but_never_shown(monkeypatch):
    async def guarded(request, body):
        key = request.headers.get("Authorization")
        refused = key != "Bearer sk-right" or body["max_tokens"] == TOKENS
        return await (refusing(401, f"bad key {key}") if refused else answer)(request, body)

    monkeypatch.setenv("OPENAI_API_KEY", "sk-right\n")
    with faulty_server(guarded) as (url, _):
        with pytest.raises(TercetError, match="HTTP 401: bad key None; give its key"):
            bench(url)
        monkeypatch.setenv("OPENAI_BASE_URL", url)
        result = bench(url, *SMALL, "--json", "-")
        with pytest.raises(TercetError, match=r"HTTP 401: bad key Bearer \[key\]; give its key"):
            bench(url, "--api-key", "sk-wrong")
    assert "bad key Bearer [key]" in result.stdout and "sk-right" not in result.output


def test_headers_are_sent_but_their_values_are_never_shown():
    async def guarded(request, body):
        sent = [request.headers.getall(name, []) for name in ("X-Tenant", "Authorization", "X-Shard")]
        refused = sent != [["team:ops"], ["Basic c2VjcmV0"], ["400"]] or body["max_tokens"] == TOKENS
        return await (refusing(400, "c2VjcmV0 is not for team:ops") if refused else answer)(request, body)

    headers = ("x-tenant:team:ops", "authorization: Basic c2VjcmV0", "X-Shard:400")
    with faulty_server(guarded) as (url, _):
        result = bench(url, *SMALL, "--json", "-", "--api-key", "k1", *(f"--header={it}" for it in headers))
    assert "HTTP 400: [Authorization] is not for [X-Tenant]" in result.stdout
    assert "team:ops" not in result.output and "c2VjcmV0" not in result.output


@pytest.mark.parametrize(
    ("base_url", "keyed"),
    [
        ("", ["https://api.openai.com/v1"]),
        ("http://LOCALHOST:80/v1", ["localhost"]),
        ("http://localhost:81", ["localhost:81"]),
        ("http://[", []),
    ],
)
def test_the_environments_key_is_only_for_the_server_that_the_environment_names(base_url, keyed):
    """Only the arguments are read: nothing is sent."""
    urls = ["https://api.openai.com/v1", "api.openai.com", "https://localhost", "localhost", "localhost:81"]
    arguments = {"urls": urls, "model": None, "api_key": None, "ttft": "1s", "tpot": "1s", "timeout": "1s"}
    env = {"OPENAI_API_KEY": "sk-mine", "OPENAI_BASE_URL": base_url}
    servers = read_servers(arguments, read_settings(arguments), env)
    assert [url for url, server in zip(urls, servers, strict=True) if server.api_key] == keyed


def test_a_strict_server_gets_plain_requests_and_so_does_the_other_server():
    async def strict(request, body):
        if "chat" not in request.path:
            raise web.HTTPNotFound
        unknown = body.keys() & {"ignore_eos", "stream_options", "max_tokens"}
        return await (refusing(400, f"unknown: {unknown}") if unknown else answer)(request, body)

    with faulty_server(strict) as (url, bodies), faulty_server() as (other, other_bodies):
        document = bench_json(url, other, *SMALL, "--body", '{"temperature": 0.5}')
    for server in document["servers"]:
        assert (server["api"], server["levels"][0]["output_tokens"]) == ("chat", 4 * TOKENS)
    assert any("sent no usage" in warning for warning in document["warnings"])
    assert bodies[-1]["messages"] == other_bodies[-1]["messages"] and bodies[-1]["temperature"] == 0.5


@pytest.mark.parametrize("status", [429, 503])
@pytest.mark.parametrize("nth", [1, 2, 3])
def test_a_busy_server_is_not_taken_for_a_strict_one(status, nth):
    def busy_once(request, body):
        return (refusing(status, "busy") if len(bodies) == nth else answer)(request, body)

    with (
        faulty_server(busy_once) as (url, bodies),
        pytest.raises(TercetError, match=f"HTTP {status}: busy; try again"),
    ):
        bench(url, *SMALL)


def test_the_report_says_what_really_passed_between_the_two():
    whole = sending(event("a b", "length", usage={"completion_tokens": TOKENS}))
    with faulty_server(whole) as (url, _):
        document = bench_json(url, *SMALL, "--body", '{"ignore_eos": false}')
    assert any("tokens came 20.0 at a time" in warning for warning in document["warnings"])
    assert document["servers"][0]["ignore_eos"] is False


@pytest.mark.parametrize(("long_ones", "trials"), [(2, 3), (3, 1)])
def test_a_search_ends_only_when_over_a_tenth_miss_alone(long_ones, trials, tmp_path):
    def fails_some(request, body):
        # Those that are short but fail too are not among the longest, so a lower rate might help them.
        fails = len(body["prompt"]) in (5, 500)
        return (refusing(500, "no") if fails else answer)(request, body)

    lengths = ([20] + [500] * long_ones + [5] + [20] * 20)[:20]
    rows = [f"2024-05-10 09:30:{i:02},{length},2" for i, length in enumerate(lengths)]
    (tmp_path / "trace").write_text("\n".join(["TIMESTAMP,ContextTokens,GeneratedTokens", *rows]))
    with faulty_server(fails_some) as (url, _):
        arguments = ("--goodput", "--speed", 1000, "--trials", 3, "--ttft", "1m", "--tpot", "1m")
        document = bench_json(url, "--trace", tmp_path / "trace", *arguments)
    (server,) = document["servers"]
    assert len(server["levels"]) == trials
    assert server["goodput"] == {"at_least": None, "below": 2000 / 2**trials}
    assert any("lower --length-scale" in warning for warning in document["warnings"]) == (trials == 1)


def test_servers_take_turns_with_the_same_prompts():
    seen = []

    async def note(request, body):
        seen.append((body["model"], tuple(body["prompt"])))
        return await answer(request, body)

    with faulty_server(after_warm_up(note), "a") as (a, _), faulty_server(after_warm_up(note), "b") as (b, _):
        bench(a, b, *SMALL)
    assert "".join(name for name, _ in seen) == "aabbbbaa"
    prompts = [[prompt for name, prompt in seen if name == server] for server in "ab"]
    assert prompts[0] == prompts[1] and len(set(prompts[0])) == 4


def test_a_server_that_cannot_be_used_is_named():
    with pytest.raises(TercetError, match="cannot connect: Connection refused"):
        bench(f"127.0.0.1:{free_port()}")
    with faulty_server(model=None) as (url, _):
        with pytest.raises(TercetError, match=r"lists no models.*--model"):
            bench(url)
        assert bench(url, "--model", "m", *SMALL).exit_code == 0


async def test_connections_have_no_limit():
    everyone = asyncio.Barrier(150)

    async def together(request, body):
        await everyone.wait()
        return await answer(request, body)

    with faulty_server(together) as (url, _):
        async with BenchClient(BenchTarget(url, "m"), 30) as client:
            records = await run_concurrent(client, [BenchRequest("a", 1)] * 150, 150)
    assert [record.error for record in records] == [None] * 150


async def test_a_stalled_client_counts_from_the_planned_arrival_and_says_so():
    def requests():
        for _ in range(3):
            yield BenchRequest("a", 1)
            time.sleep(0.1)

    overhead = ClientOverhead()
    with faulty_server() as (url, _):
        async with BenchClient(BenchTarget(url, "m")) as client, monitor_run("", [], 3, overhead):
            records = await run_arrivals(client, requests())
    assert records[2].ttft >= 0.2 and overhead.is_bottleneck


async def test_a_trial_stops_once_it_cannot_pass():
    with faulty_server(after_warm_up(hang)) as (url, _):
        async with BenchClient(BenchTarget(url, "m")) as client:
            requests = (BenchRequest("a", TOKENS, arrival=0 if i < 3 else 3600) for i in range(20))
            passed, records = await run_trial(client, requests, 20, LatencySlo(0.01, 1))
    assert (passed, len(records)) == (False, 3)


async def test_an_agents_history_holds_the_servers_answers():
    with faulty_server() as (url, bodies):
        async with BenchClient(BenchTarget(url, "m", chat=True)) as client:
            first, second = await run_agents(
                client, [[ScriptedTurn(0, "task", 2), ScriptedTurn(0.02, "result", 1)]]
            )
    history = [(message["role"], message["content"]) for message in bodies[1]["messages"]]
    assert history == [("user", "task"), ("assistant", " a a"), ("user", "result")]
    assert second.arrival >= first.ended + 0.02


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--concurrency 1,x", "'x' is not a number"),
        ("--concurrency 1.5", "whole numbers"),
        ("--rate nan", "'nan' is not a number"),
        ("--rate 1 --concurrency 2", "--concurrency does not go with --rate"),
        ("--turns 2", "--turns needs --agents"),
        ("--speed 2", "--speed needs --trace"),
        ("--trials 2", "--trials needs --goodput"),
        ("--goodput --rate 1,2", "give one rate"),
        ("--concurrency 8 --requests 4", "cannot keep 8 users busy"),
        ("--ttft 200", "like 20ms"),
        ("--body [1]", "must be a JSON object"),
        ('--body {"stream":false}', "cannot set stream"),
        *((f"--header {it}", "a name, a colon and a value") for it in ("X-A", "X-A:", ":b", "X-A:é", "X(:b")),
        ("--model a --model b", "once for each URL"),
        ("ftp://127.0.0.1", "is not a URL"),
        ("http://me:secret@127.0.0.1", "cannot have a password"),
        ("--trace missing.csv", "cannot read missing.csv"),
        ("--trace kept.json --json ./kept.json", "must be different files"),
        ("--json missing/results.json", "cannot write missing/results.json"),
        ("--json .", "Is a directory"),
        ("--json new.json --chart chart.gif", "must end in .png or .svg"),
        ("--json kept.json --chart chart.png", "needs matplotlib"),
    ],
)
def test_bad_arguments_are_refused_before_anything_is_sent_or_lost(arguments, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    (tmp_path / "kept.json").write_text("kept")
    with pytest.raises(UsageError, match=re.escape(message)):
        bench(f"127.0.0.1:{free_port()}", *arguments.split())
    assert [path.read_text() for path in tmp_path.iterdir()] == ["kept"]
