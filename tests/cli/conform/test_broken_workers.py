"""A worker with one fault fails the rule for it, and the failure names the fault."""

import numpy as np
import pytest

from support.conformance import judge, served
from tercet_proto import frames
from tercet_proto.encodings import decode_page, encode_page
from tercet_proto.kv_spec import KvSpec
from tercet_workers.kv_transfer import loader
from tercet_workers.scheduling import page_pool
from tercet_workers.service import grpc_services, messages
from tercet_workers.service import session as worker_session

PAGE_RULES = {
    "prefill": ("frames", "checksums", "page-layout", "page-rope", "page-values"),
    "decode": ("answers", "handoff-call", "handoff-pages", "handoff-values", "handoff-formats"),
}


class Misread:
    """The real back end, with a mistake between its own pages and the wire's."""

    def __init__(self, backend, info, to_wire, from_wire):
        self._backend, self._shape = backend, KvSpec.of(info)
        self._to_wire, self._from_wire = to_wire, from_wire

    def __getattr__(self, name):
        return getattr(self._backend, name)

    def export_page(self, page):
        return self._changed(self._backend.export_page(page), self._to_wire)

    def import_page(self, page, data):
        self._backend.import_page(page, self._changed(data, self._from_wire))

    def _changed(self, data, change):
        spec = self._shape
        page = decode_page(data, self.kv_format, spec).reshape(spec.layers, 2, spec.by_layer[0].heads, 32, -1)
        return encode_page(change(page), self.kv_format, spec)


def swap_heads(page):
    return page[:, :, ::-1]


def swap_keys_and_values(page):
    return page[:, ::-1]


def pair_neighbours(page):
    page[:, 0, ..., ::2], page[:, 0, ..., 1::2] = np.split(page[:, 0].copy(), 2, axis=-1)
    return page


def pair_halves(page):
    page[:, 0] = np.concatenate([page[:, 0, ..., ::2], page[:, 0, ..., 1::2]], axis=-1)
    return page


def lose_last_layer(page):
    page[-1] = 0
    return page


@pytest.mark.parametrize(
    ("role", "to_wire", "from_wire", "rule", "words"),
    [
        ("prefill", swap_heads, None, "page-layout", "KV heads are in the order [1, 0]"),
        ("prefill", swap_keys_and_values, None, "page-layout", "values before keys"),
        ("prefill", pair_neighbours, None, "page-rope", "neighbouring dimensions"),
        ("prefill", lose_last_layer, None, "page-values", "keys of layer 1"),
        ("prefill", lambda page: page * np.nan, None, "page-layout", "not finite"),
        ("decode", None, swap_heads, "handoff-values", "KV heads are in the order [1, 0]"),
        ("decode", None, pair_halves, "handoff-values", "neighbouring dimensions"),
        ("decode", None, np.zeros_like, "handoff-values", "whatever the pages hold"),
    ],
)
async def test_wrong_pages(tiny, role, to_wire, from_wire, rule, words):
    async with served(role, tiny, lambda *real: Misread(*real, to_wire, from_wire)) as address:
        failures = (await judge(address, *PAGE_RULES[role]))["FAIL"]
    assert list(failures) == [rule]
    assert words in failures[rule]


class Anything:
    def __ne__(self, other):
        return False


def nothing(*_):
    return None


@pytest.mark.parametrize(
    ("role", "fault", "rule", "words"),
    [
        ("prefill", (page_pool.PagePool, "free", nothing), "leaks", "leaks pages: 3 more"),
        ("decode", (page_pool.PagePool, "free", nothing), "leaks", "leaks pages: 4 more"),
        ("decode", (loader.KvLoader, "stop", nothing), "handoff-cancellation", "still open"),
        ("prefill", (messages, "root_key", lambda *_: bytes(32)), "checksums", "wrong checksum"),
        ("decode", (messages, "root_key", lambda *_: bytes(32)), "tenants", "96 cached tokens"),
        ("decode", (frames, "checksum", lambda *_: Anything()), "handoff-checksums", "after a flipped bit"),
        ("decode", (messages, "MAX_TOP_LOGPROBS", 65), "start-errors", "top_logprobs 65 gave tokens"),
        (
            "prefill",
            (
                grpc_services,
                "_STATUS",
                dict.fromkeys(grpc_services._STATUS, grpc_services.grpc.StatusCode.INVALID_ARGUMENT),
            ),
            "prefill-errors",
            "more than max_tokens gave INVALID_ARGUMENT, not OUT_OF_RANGE",
        ),
        ("prefill", (worker_session, "HEARTBEAT_SECONDS", 60), "heartbeats", "silent"),
    ],
)
async def test_wrong_behaviour(tiny, monkeypatch, role, fault, rule, words):
    monkeypatch.setattr(*fault)
    for module in ("worker", "rules.handoff", *(["session"] if rule == "heartbeats" else [])):
        monkeypatch.setattr(f"tercet.conform.{module}.SILENCE_SECONDS", 1.0)
    async with served(role, tiny) as address:
        found = await judge(address, rule)
    assert words in found["FAIL"][rule]
