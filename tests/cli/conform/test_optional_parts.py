"""What a worker may leave out is skipped, and what it offers wrongly fails the rule for it."""

import grpc
import pytest

from support.conformance import SMALL_HOT_TIER, judge, served
from tercet_proto import frames
from tercet_proto.v1 import worker_pb2 as pb
from tercet_workers.kv_transfer import bulk, bulk_stream, loader, sender
from tercet_workers.service import cache_feed, decode, grpc_services, messages, prefill

FETCH_RULES = {"fetch-pages", "fetch-end", "fetch-tenants", "fetch-errors"}
Service = grpc_services.WorkerService


def changed(owner, name, change):
    """A patch that calls `change(the real function, its arguments)`."""
    real = getattr(owner, name)
    return owner, name, lambda *args, **options: change(real, *args, **options)


def with_fields(message, **fields):
    copy = type(message).FromString(message.SerializeToString())
    for name in fields:
        copy.ClearField(name)
    copy.MergeFrom(type(message)(**fields))
    return copy


def fetch_is(handler):
    real = Service.Fetch

    async def fetch(self, request, context):
        await handler(real, self, request, context)

    return Service, "Fetch", fetch


async def unimplemented(real, self, request, context):
    await context.abort(grpc.StatusCode.UNIMPLEMENTED, "no")


async def computing(real, self, request, context):
    await self.Prefill(request, context)


async def for_any_instance(real, self, request, context):
    await real(self, with_fields(request, instance=self._worker.info.instance), context)


async def from_the_start(real, self, request, context):
    await real(self, with_fields(request, first_page=0), context)


async def nothing(*_):
    return None


class Anything(int):
    def __ne__(self, other):
        return False


class AnySecret(dict):
    def pop(self, _, default):
        return self.popitem()[1] if self else default


def taking_any_secret(real, self, host, **options):
    real(self, host, **options)
    self._offers = AnySecret()


def other_draws(real, start, model):
    sampling = with_fields(start.sampling, seed=start.sampling.seed + start.flex)
    return real(with_fields(start, sampling=sampling), model)


def backwards(real, samples):
    return real(samples)[::-1]


def other_tokens(real, request, model):
    return real(with_fields(request, tokens=request.tokens[::-1]) if request.flex else request, model)


def big_endian(_, length):
    return length.to_bytes(4, "big")


def reversed_keys(real, *args):
    return (changes := real(*args)) and pb.CacheChanges(added=changes.added[::-1])


def blank_pages(real, page, key):
    return real(frames.WirePage(page.number, page.format, bytes(len(page.data)), True), key)


NO_TENANTS = (messages, "root_key", lambda *_: bytes(32))
NO_CHECKSUMS = changed(frames, "checksum", lambda real, *args: Anything(real(*args)))
ONLY_NEWS = changed(cache_feed.CacheFeed, "watch", lambda real, self, wake, _: real(self, wake, list))
NO_FLEX = changed(decode, "decode_sequence", lambda real, it, model: real(with_fields(it, flex=False), model))


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    monkeypatch.setattr("tercet.conform.rules.cache.SILENCE_SECONDS", 1.0)


@pytest.mark.parametrize(
    ("role", "fault", "rule", "words"),
    [
        ("decode", changed(sender, "serialise_page", blank_pages), "fetch-pages", "off by 100%"),
        ("prefill", fetch_is(from_the_start), "fetch-pages", "[0, 1, 2] came, not [2]"),
        ("decode", NO_TENANTS, "fetch-pages", "wrong checksum"),
        ("prefill", fetch_is(computing), "fetch-end", "[0, 1, 2] came"),
        ("decode", NO_TENANTS, "fetch-tenants", "a new tenant was sent pages"),
        ("decode", fetch_is(for_any_instance), "fetch-errors", "another instance gave OK"),
        (
            "prefill",
            changed(cache_feed.CacheFeed, "take_changes", reversed_keys),
            "cache-reports",
            "open session",
        ),
        ("decode", ONLY_NEWS, "cache-reports", "a new session was told of 0"),
        ("prefill", NO_CHECKSUMS, "sources", "sends another tenant's, its pages are off"),
        ("decode", NO_CHECKSUMS, "sources", "sends another tenant's, logprobs are off"),
        ("decode", changed(decode, "decode_sequence", other_draws), "flex", "as flex it sent"),
        ("prefill", changed(prefill, "prefill_sequence", other_tokens), "flex", "its pages differ"),
        ("decode", changed(decode, "logprobs_messages", backwards), "prompt-logprobs", "logprobs are off"),
        ("decode", NO_FLEX, "flex-limits", "ended with CODE_TOO_LONG"),
        ("prefill", changed(bulk_stream, "_length_prefix", big_endian), "bulk-frames", "a frame's length"),
        ("prefill", changed(bulk.BulkListener, "__init__", taking_any_secret), "bulk-secret", "was not sent"),
    ],
)
async def test_a_fault_fails_its_rule(tiny, monkeypatch, role, fault, rule, words):
    monkeypatch.setattr(*fault)
    async with served(role, tiny, **SMALL_HOT_TIER) as address:
        found = await judge(address, rule)
    assert words in found["FAIL"][rule]


@pytest.mark.parametrize(
    ("role", "own"), [("prefill", {"bulk-frames", "bulk-secret"}), ("decode", {"flex-limits"})]
)
async def test_a_worker_that_offers_none_of_it_fails_nothing(tiny, monkeypatch, role, own):
    monkeypatch.setattr(*fetch_is(unimplemented))
    monkeypatch.setattr(cache_feed.CacheFeed, "take_changes", lambda *_: None)
    monkeypatch.setattr(loader, "fetch_pages", nothing)
    monkeypatch.setattr(bulk.BulkListener, "_open", nothing)
    monkeypatch.setattr(*NO_FLEX)
    optional = {*FETCH_RULES, "cache-reports", "sources", *own}
    async with served(role, tiny) as address:
        found = await judge(address, "flex", *optional)
    assert (found["pass"].keys(), found["skip"].keys()) == ({"flex"}, optional)
