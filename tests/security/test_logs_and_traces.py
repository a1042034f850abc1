"""What a request leaves in the logs, the metrics and a trace collector, and what it must not."""

import gzip
import json
import logging
import os
import socket
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from prometheus_client import generate_latest
from tokenizers import Tokenizer

from gateway.harness import http
from support.members import mount
from support.processes import gateway, running, wait_until, worker
from support.tools import McpServer, tool_worker, wait_for_servers
from tercet_core.runtime.logs import JsonFormatter, TextFormatter
from tercet_core.runtime.metrics.gateway import GatewayMetrics
from tercet_core.runtime.metrics.tenants import MAX_TENANTS, OTHERS

KEY, PRIVATE = "sk-a-key-that-no-log-may-hold", "marmalade"
HEADERS = {"Authorization": f"Bearer {KEY}"}
CHAT = {"model": "smol", "messages": [{"role": "user", "content": f"{PRIVATE} " * 30}], "max_tokens": 5}


class Collector(BaseHTTPRequestHandler):
    def do_POST(self):
        data = self.rfile.read(int(self.headers["Content-Length"]))
        sent = ExportTraceServiceRequest.FromString(
            gzip.decompress(data) if self.headers["Content-Encoding"] else data
        )
        for group in sent.resource_spans:
            (service,) = (
                it.value.string_value for it in group.resource.attributes if it.key == "service.name"
            )
            self.server.spans += [(service, span) for scope in group.scope_spans for span in scope.spans]
        self.send_response(200)
        self.send_header("Content-Length", "0")
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def pool(models, tmp_path_factory):
    with ThreadingHTTPServer(("127.0.0.1", 0), Collector) as collector:
        collector.spans = []
        threading.Thread(target=collector.serve_forever, daemon=True).start()
        env = {"TERCET_LOG_LEVEL": "debug", "OTEL_BSP_SCHEDULE_DELAY": "100", "no_proxy": "127.0.0.1"}
        env["OTEL_EXPORTER_OTLP_ENDPOINT"] = f"http://127.0.0.1:{collector.server_port}"
        prefill, decode = (worker(role, models, env=env) for role in ("prefill", "decode"))
        with McpServer("wiki", stdio=True) as wiki:
            tools, keys = tool_worker(wiki, env=env), mount(tmp_path_factory.mktemp("keys"), acme=KEY)
            front = gateway([prefill], [decode], models, tool_workers=[tools], keys_dir=keys, env=env)
            with running(prefill, decode, tools, front) as processes:
                wait_for_servers(tools, ["wiki"])
                yield SimpleNamespace(
                    front=front, processes=processes, collector=collector, folder=models[0].source
                )
        collector.shutdown()


def post(pool, path, body, **headers):
    return http.post(pool.front.url + path, json=body, headers=HEADERS | headers)


def lines(process, request_id):
    entries = (json.loads(line) for line in process.log().splitlines() if line.startswith("{"))
    return [entry for entry in entries if entry.get("request_id") == request_id]


def usage_of(pool, reply):
    def found():
        return [it for it in lines(pool.front, reply.headers["X-Request-Id"]) if it["message"] == "usage"]

    (record,) = wait_until(found, "the usage record")
    return record


def test_one_id_and_one_trace_follow_a_loop_through_every_role(pool):
    quote = Tokenizer.from_file(f"{pool.folder}/tokenizer.json").token_to_id('"')
    asked = {
        "model": "smol",
        "input": PRIVATE,
        "tools": [{"type": "code_interpreter", "container": {"type": "auto"}}],
    }
    asked |= {
        "tool_choice": "required",
        "max_tool_calls": 1,
        "max_output_tokens": 100,
        "logit_bias": {quote: 100},
    }
    trace_id = "0af7651916cd43dd8448eb211c80319c"
    reply = post(pool, "/v1/responses", asked, traceparent=f"00-{trace_id}-b7ad6b7169203331-01")
    request_id, usage, record = reply.headers["X-Request-Id"], reply.json()["usage"], usage_of(pool, reply)
    assert reply.json()["id"] == f"resp_{request_id}"
    assert (record["prompt_tokens"], record["output_tokens"]) == (
        usage["input_tokens"],
        usage["output_tokens"],
    )
    assert record["cached_tokens"] == usage["input_tokens_details"]["cached_tokens"] > 0
    assert (record["tenant"], record["tool_calls"], record["outcome"]) == ("acme", 1, "ok")
    assert [lines(it, request_id)[0]["message"] for it in pool.processes] == [
        "prefill",
        "decode",
        "tool",
        "usage",
    ]

    def spans():
        return [(service, span) for service, span in pool.collector.spans if span.trace_id.hex() == trace_id]

    wanted = {("tercet-gateway", name) for name in ("POST /v1/responses", "queue", "decode")}
    wanted |= {("tercet-prefill", "prefill"), ("tercet-tools", "tool")}
    wanted |= {("tercet-decode", "handoff"), ("tercet-decode", "queue")}
    wait_until(lambda: {(service, span.name) for service, span in spans()} == wanted, "every span")
    (root,) = (span for _, span in spans() if span.name.startswith("POST"))
    assert root.parent_span_id.hex() == "b7ad6b7169203331"
    assert {span.parent_span_id for _, span in spans() if span is not root} == {root.span_id}
    assert all(span.start_time_unix_nano <= span.end_time_unix_nano for _, span in spans())


@pytest.mark.parametrize(
    ("path", "body", "outcome"),
    [
        ("/v1/chat/completions", CHAT | {"n": 2}, "ok"),
        ("/v1/chat/completions", CHAT | {"stream": True, "service_tier": "flex"}, "ok"),
        ("/v1/messages", CHAT | {"stream": True}, "ok"),
        ("/v1/messages/count_tokens", {"model": "smol", "messages": CHAT["messages"]}, "ok"),
        ("/v1/chat/completions", CHAT | {"model": PRIVATE}, "model_not_found"),
        ("/v1/chat/completions", CHAT | {PRIVATE: 1}, "unknown_parameter"),
        (
            "/v1/chat/completions",
            CHAT | {"messages": [{"role": "user", "content": "word " * 9000}]},
            "context_length_exceeded",
        ),
    ],
)
def test_each_request_has_one_record_that_agrees_with_the_tenants_counters(pool, path, body, outcome):
    def counted():
        kinds = ("prompt", "cached", "output")
        return {it: pool.front.metric("tercet_tenant_tokens_total", tenant="acme", kind=it) for it in kinds}

    before = counted()
    replies = [post(pool, path, body, **{"X-Request-Id": "mine"}) for _ in range(2)]
    records = [usage_of(pool, reply) for reply in replies]
    assert records[0]["request_id"] != records[1]["request_id"]
    assert {(it["outcome"], it["client_request_id"], it["path"]) for it in records} == {
        (outcome, "mine", path)
    }
    assert counted() == {
        kind: count + sum(it[f"{kind}_tokens"] for it in records) for kind, count in before.items()
    }
    assert bool(records[1]["cached_tokens"]) == (outcome == "ok" and "max_tokens" in body)


def test_a_client_that_hangs_up_pays_for_what_was_made(pool):
    asked = CHAT | {"stream": True, "max_tokens": 16000, "ignore_eos": True}
    with http.stream("POST", f"{pool.front.url}/v1/chat/completions", json=asked, headers=HEADERS) as reply:
        next(reply.iter_lines())
    record = usage_of(pool, reply)
    assert (
        record["outcome"] == "cancelled" and 0 < record["output_tokens"] < 16000 and record["prompt_tokens"]
    )


def test_no_key_prompt_or_argument_is_logged_or_traced_even_at_debug_level(pool):
    accept = {"Accept": "application/json, text/event-stream"}
    for name, arguments in (("wiki__echo", {"text": PRIVATE}), ("python", {"code": PRIVATE}), (PRIVATE, {})):
        call = {
            "jsonrpc": "2.0",
            "id": 1,
            "method": "tools/call",
            "params": {"name": name, "arguments": arguments},
        }
        assert PRIVATE in (reply := post(pool, "/mcp", call, **accept)).text
    post(
        pool,
        "/mcp",
        {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": [PRIVATE]}},
        **accept,
    )
    post(pool, "/mcp", {"jsonrpc": "2.0", "method": PRIVATE, "params": {"text": PRIVATE}}, **accept)
    head = "POST /v1/completions HTTP/1.1\r\nHost: localhost\r\n"
    for text in (
        f"{head}Authorization: Bearer {KEY}{'x' * 9000}\r\n\r\n",
        f"{head}Authorization Bearer {KEY}\r\n\r\n",
        f"{head}Authorization: Bearer {KEY}\r\nTransfer-Encoding: chunked\r\n\r\n{PRIVATE}\r\n\r\n",
        f"{head}Authorization: Bearer {KEY}\r\nContent-Length: 1\r\n\r\n{{{PRIVATE}\r\n\r\n",
    ):
        with socket.create_connection(("127.0.0.1", pool.front.settings.port), 30) as connection:
            connection.sendall(text.encode())
            assert connection.recv(100).startswith(b"HTTP/1.")
    usage_of(pool, reply := post(pool, "/v1/chat/completions", CHAT))
    wait_until(lambda: reply.headers["X-Request-Id"] in str(pool.collector.spans), "its spans")
    for record in (*(it.log() for it in pool.processes), str(pool.collector.spans)):
        assert KEY not in record and PRIVATE not in record


def test_tenants_from_a_header_make_only_so_many_series():
    metrics = GatewayMetrics()
    metrics.tenants.show_header(True)
    for number in range(2 * MAX_TENANTS):
        metrics.tenants.count_request(f"tenant {number}", "ok")
    metrics.tenants.declare("paying", "smol")
    metrics.tenants.count_request("paying", "ok")
    (family,) = (it for it in metrics.registry.collect() if it.name == "tercet_tenant_requests")
    counts = {sample.labels["tenant"]: sample.value for sample in family.samples}
    assert (len(counts), counts[OTHERS], counts["paying"]) == (MAX_TENANTS + 2, MAX_TENANTS, 1)


@pytest.mark.parametrize("was_shown", [False, True])
@pytest.mark.parametrize(
    ("owner", "tenant"), [("acme", "acme/private"), ("default", "private"), ("default", "private/private")]
)
def test_a_tenant_from_a_header_counts_as_its_keys_owner(owner, tenant, was_shown):
    metrics = GatewayMetrics()
    if was_shown:
        metrics.tenants.show_header(True)
        metrics.tenants.count_request(tenant, "ok")
    for _ in range(2):  # Each reload of the settings does this again.
        metrics.tenants.show_header(False)
        metrics.tenants.declare(owner, "smol")
        metrics.tenants.count_request(tenant, "ok")
        metrics.tenants.count_tokens(tenant, "smol", 10, 0, 3)
    assert b"private" not in generate_latest(metrics.registry)
    value = metrics.registry.get_sample_value
    assert value("tercet_tenant_requests_total", {"tenant": owner, "outcome": "ok"}) == 2
    assert value("tercet_tenant_tokens_total", {"tenant": owner, "model": "smol", "kind": "output"}) == 6


def test_no_log_level_drops_the_usage_records():
    program = (
        "import logging, tercet_core.runtime.logs as logs; logs.configure_logging('gateway')\n"
        "for name in ('usage', 'server'): logging.getLogger('tercet_gateway.' + name).info(name)"
    )
    env = os.environ | {"TERCET_LOG_LEVEL": "error", "TERCET_LOG_FORMAT": "json"}
    logged = subprocess.run([sys.executable, "-c", program], env=env, capture_output=True, check=True).stderr
    assert [json.loads(line)["message"] for line in logged.splitlines()] == ["usage"]


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.text(st.characters() | st.sampled_from('\n\r\x1b "=\u2028')))
def test_any_text_stays_one_printable_line(text):
    record = logging.makeLogRecord(
        {"msg": "%s", "args": (text,), "levelname": "INFO", "fields": {"tenant": text}}
    )
    assert TextFormatter("gateway").format(record).isprintable()
    line = JsonFormatter("gateway").format(record)
    assert line.isprintable() and json.loads(line)["tenant"] == text
