"""Errors in a pool's keys and tenants."""

import random

import pytest

from tercet_core.runtime.api_keys import ApiKeys, shared_key_errors, unknown_tenant_errors

KEYS = ApiKeys.parse({"research": b"one", "sales": b"# two"})


@pytest.mark.parametrize("seed", range(30))
def test_a_key_is_valid_only_if_exactly_one_tenant_has_it(seed):
    rng = random.Random(seed)
    held = {tenant: rng.choices([f"sk-{n}" for n in range(8)], k=3) for tenant in ("a", "b", "c")}
    saved = [("\n", "utf-8"), (" \r\n", "utf-8-sig"), ("\r\n", "utf-16")]
    keys = ApiKeys.parse(
        {it: end.join(held[it]).encode(form) for it, (end, form) in zip(held, saved, strict=True)}
    )
    said = " ".join(shared_key_errors(keys))
    for key in {key for each in held.values() for key in each}:
        owners = [tenant for tenant in held if key in held[tenant]]
        assert keys.tenant(key) == (owners[0] if len(owners) == 1 else None)
        assert len(owners) == 1 or f"tenants {' and '.join(owners)} have" in said
    assert "sk-" not in said


@pytest.mark.parametrize(
    ("name", "keys", "has_header", "error"),
    [
        ("research", KEYS, False, None),
        ("sales", KEYS, False, None),
        ("reserach", KEYS, False, "did you mean research?"),
        ("Research", KEYS, False, "did you mean research?"),
        ("research/ana", KEYS, False, "no entry"),
        ("research/ana", KEYS, True, None),
        ("reserach/ana", KEYS, True, "did you mean research?"),
        ("default", None, False, None),
        ("research", None, False, "without keys or a header"),
        ("research", None, True, None),
    ],
)
def test_a_listed_tenant_that_no_request_can_have_is_named(name, keys, has_header, error):
    found = unknown_tenant_errors([name], keys, has_header=has_header)
    assert [name in it and error in it for it in found] == ([True] if error else [])
