"""The certificates that the operator issues, and its check of a user's, by real handshakes."""

import random
from datetime import UTC, datetime, timedelta

import pytest
import trustme
from cryptography import x509

from tercet_operator.controller.certificates import (
    LIFETIME,
    RENEWAL_PERIOD,
    certificate_fault,
    is_intact,
    renewed,
)

NAME = "demo.team.svc"
NOW = datetime.now(UTC)


def accepts(trusting, showing):
    return certificate_fault(showing | {"ca.crt": trusting["ca.crt"]}, NAME) is None


def generations(count):
    versions = [renewed({}, NAME, NOW)]
    while len(versions) < count:
        versions.append(renewed(versions[-1], NAME, NOW))
    return versions


def test_pods_one_renewal_apart_accept_each_other_and_an_older_key_is_refused():
    versions = generations(5)
    assert len({it["tls.key"] for it in versions}) == 5
    for one, trusting in enumerate(versions):
        for other, showing in enumerate(versions):
            assert accepts(trusting, showing) == (abs(one - other) <= 1)


def test_no_authoritys_key_is_stored_and_a_member_cannot_sign():
    (secret,) = generations(1)
    assert b"".join(secret.values()).count(b"BEGIN PRIVATE KEY") == 2
    for entry in ("tls.crt", "next.crt"):
        extensions = x509.load_pem_x509_certificate(secret[entry]).extensions
        assert not extensions.get_extension_for_class(x509.BasicConstraints).value.ca


def test_another_pools_certificate_is_refused():
    assert not accepts(renewed({}, NAME, NOW), renewed({}, NAME, NOW))


def test_the_longest_name_fits():
    name = f"{'p' * 50}.{'n' * 63}.svc"
    assert certificate_fault(renewed({}, name, NOW), name) is None


@pytest.mark.parametrize("seed", range(40))
def test_any_damage_to_a_key_or_certificate_is_seen_and_repaired(seed):
    rng, (secret, other) = random.Random(seed), (renewed({}, NAME, NOW) for _ in range(2))
    entry = rng.choice(sorted(secret))
    damaged = secret | {
        entry: rng.choice([b"", b"text", secret[entry][:200], other[entry], rng.randbytes(99)])
    }
    if rng.random() < 0.2:
        del damaged[entry]
    assert is_intact(secret, NOW) and not is_intact(damaged, NOW)
    repaired = renewed(damaged, NAME, NOW)
    assert is_intact(repaired, NOW) and certificate_fault(repaired, NAME) is None
    assert accepts(secret, repaired) == (entry != "ca.crt")


def test_one_that_would_expire_before_the_next_renewal_is_replaced():
    old = renewed({}, NAME, NOW - LIFETIME + RENEWAL_PERIOD / 2)
    assert not is_intact(old, NOW)
    assert is_intact(renewed(old, NAME, NOW), NOW)


def own(name=NAME, authority=None, **options):
    authority = authority or trustme.CA()
    leaf = authority.issue_cert(name, **options)
    chain = b"".join(pem.bytes() for pem in leaf.cert_chain_pems)
    return {"ca.crt": authority.cert_pem.bytes(), "tls.crt": chain, "tls.key": leaf.private_key_pem.bytes()}


@pytest.mark.parametrize(
    "make",
    [
        own,
        lambda: own("*.team.svc"),
        lambda: own(key_type=trustme.KeyType.RSA),
        lambda: own(authority=trustme.CA().create_child_ca()),
        lambda: {name: pem.replace(b"\n", b"\r\n") for name, pem in own().items()},
    ],
)
def test_a_users_certificate_passes_in_its_usual_forms(make):
    assert certificate_fault(make(), NAME) is None


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: own("other.team.svc"), "Hostname mismatch"),
        (lambda: own(not_after=NOW - timedelta(days=1)), "expired"),
        (lambda: own(not_before=NOW + timedelta(days=1)), "not yet valid"),
        (lambda: own() | {"ca.crt": own()["ca.crt"]}, "issuer"),
        (lambda: own() | {"tls.key": own()["tls.key"]}, "KEY_VALUES_MISMATCH"),
        (lambda: own() | {"tls.crt": b"text"}, "PEM"),
        (lambda: own() | {"ca.crt": b""}, "PEM"),
        (lambda: {"tls.crt": b"", "tls.key": b""}, "lacks ca.crt"),
    ],
)
def test_a_certificate_that_pods_would_refuse_is_named_with_its_cause(make, cause):
    assert cause in certificate_fault(make(), NAME)
