import hashlib
import struct

from hypothesis import given, settings
from hypothesis import strategies as st

from tercet_proto.keys import PAGE_TOKENS, digest, model_fingerprint, page_keys, root_key

FINGERPRINT = bytes(32)
tokens = st.lists(st.integers(0, 2**32 - 1), min_size=PAGE_TOKENS, max_size=4 * PAGE_TOKENS)


def hashed(*fields):
    return hashlib.sha256(b"".join(len(field).to_bytes(8, "little") + field for field in fields)).digest()


def test_keys_are_what_the_specification_says():
    config, first, second = b"c" * 32, b"1" * 32, b"2" * 32
    fingerprint = hashed(b"tercet.v1.model", config, first + second, b"bf16", b"lossless")
    root = hashed(b"tercet.v1.root", fingerprint, "tenant é".encode())
    one = hashlib.sha256(root + struct.pack("<32I", *range(32))).digest()
    two = hashlib.sha256(one + struct.pack("<32I", *range(32, 64))).digest()
    assert model_fingerprint(config, [first, second], "bf16") == fingerprint
    assert page_keys(root_key(fingerprint, "tenant é"), range(70)) == [one, two]


@settings(derandomize=True, deadline=None, max_examples=50)
@given(tokens, st.data())
def test_a_changed_token_changes_its_page_and_every_later_one(original, data):
    position = data.draw(st.integers(0, len(original) - 1))
    changed = [*original[:position], original[position] ^ 1, *original[position + 1 :]]
    pairs = zip(page_keys(FINGERPRINT, original), page_keys(FINGERPRINT, changed), strict=True)
    assert [a == b for a, b in pairs] == [
        page < position // PAGE_TOKENS for page in range(len(original) // PAGE_TOKENS)
    ]


def test_tenants_and_models_share_no_key():
    roots = [
        root_key(fingerprint, tenant) for fingerprint in (FINGERPRINT, b"1" * 32) for tenant in ("", "a")
    ]
    assert len({page_keys(root, [1] * PAGE_TOKENS)[0] for root in roots}) == 4


def test_fields_cannot_run_together():
    assert len({digest(b"ab", b"c"), digest(b"a", b"bc"), digest(b"abc"), digest(b"abc", b"")}) == 4
