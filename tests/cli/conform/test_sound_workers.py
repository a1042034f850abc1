"""Our own workers keep every rule. This is also the test of the protocol's error tables."""

import asyncio
from contextlib import AsyncExitStack

import pytest

from support.conformance import SMALL_HOT_TIER, judge, served
from support.processes import SMOL

KINDS = [
    {"backend": "fused", "profile": "speed", **SMALL_HOT_TIER},
    {"backend": "torch", "wire_format": "int8", "kv_format": "f16"},
]


async def test_both_back_ends_pass_in_both_roles(tiny):
    """At once, since most of the time goes to waiting for heartbeats and silence."""
    async with AsyncExitStack() as stack:
        addresses = [
            await stack.enter_async_context(served(role, tiny, **kind))
            for role in ("prefill", "decode")
            for kind in KINDS
        ]
        results = await asyncio.gather(*map(judge, addresses))
    for found in results:
        assert found["FAIL"] == {}
        assert found["skip"].keys() - {"flex-limits", "bulk-keys"} == {
            "internal-errors",
            "draining",
            "members-only",
            "mutual-tls",
        }
    assert "flex-limits" in results[2]["pass"]


@pytest.mark.parametrize(("role", "rule"), [("prefill", "page-values"), ("decode", "handoff-values")])
async def test_the_real_model_is_within_tolerance(role, rule):
    async with served(role, SMOL) as address:
        found = await judge(address, "fingerprint", rule)
    assert found["pass"].keys() == {"fingerprint", rule}
