"""KV on a bulk connection in a pool with mutual TLS."""

import random
import secrets

import pytest
import trustme

from support.conformance import judge, served
from support.members import POOL_NAME, mount, mount_certificate
from support.processes import free_port
from tercet_core.settings.process import CredentialSettings
from tercet_proto.frames import FrameError
from tercet_workers.kv_transfer import bulk
from tercet_workers.kv_transfer.bulk_stream import KEY_BYTES, FrameCipher

TLS_RULES = {"mutual-tls", "members-only", "bulk-frames", "bulk-secret", "bulk-keys"}


@pytest.fixture
def trust(tmp_path):
    return CredentialSettings(
        secrets_dir=mount(tmp_path / "members", current="the-secret-of-this-pool"),
        tls_dir=mount_certificate(tmp_path / "tls", trustme.CA()),
        tls_name=POOL_NAME,
        health_port=free_port(),
    )


async def judged(role, models, trust, *rules):
    async with served(role, models[0], trust=trust) as address:
        return await judge(address, *rules, secrets=trust.secrets_dir, tls=trust.tls_dir, tls_name=POOL_NAME)


async def test_our_workers_keep_the_rules_under_tls(models, trust):
    assert (await judged("prefill", models, trust, *TLS_RULES))["pass"].keys() == TLS_RULES
    # The command's own peer offers no bulk connection, like a worker from before they were encrypted.
    assert (await judged("decode", models, trust, "handoff-values"))["pass"].keys() == {"handoff-values"}


@pytest.mark.parametrize(
    ("fault", "rule", "words"),
    [
        ((FrameCipher, "encrypt", lambda _, frame: frame), "bulk-frames", "does not decrypt"),
        ((bulk.BulkListener, "is_wanted", lambda *_: True), "bulk-keys", "offers a plain"),
        ((secrets, "token_bytes", lambda count: b"k" * count), "bulk-keys", "the same key"),
    ],
)
async def test_a_worker_that_would_expose_pages_fails_a_rule(models, trust, monkeypatch, fault, rule, words):
    monkeypatch.setattr(*fault)
    assert words in (await judged("prefill", models, trust, rule))["FAIL"][rule]


@pytest.mark.parametrize("seed", range(20))
def test_a_frame_that_is_changed_cut_repeated_or_moved_is_refused(seed):
    draw = random.Random(seed)
    key, frames = draw.randbytes(KEY_BYTES), [draw.randbytes(draw.choice([0, 1, 5000]))] * 3
    first, second, third = map(FrameCipher(key).encrypt, frames)
    flipped = bytearray(second)
    flipped[draw.randrange(len(second))] ^= 1 << draw.randrange(8)
    for wrong in (flipped, second[: draw.randrange(len(second))], first, third):
        receiver = FrameCipher(key)
        assert receiver.decrypt(first) == frames[0]
        with pytest.raises(FrameError, match="authentication"):
            receiver.decrypt(wrong)
