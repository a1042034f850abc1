"""The certificate that the operator issues to a pool, and the check of one that a user gives.

Each certificate has an authority of its own, whose key is never stored. The Secret holds the certificate in
use and the next one, and `ca.crt` trusts both, and the one before. So pods that see a renewal at different
times still accept each other, and a leaked key is worthless two renewals later. Since that is what retires a
key, certificates can be valid for years, and a pool goes on serving while no operator runs.
"""

import secrets
import ssl
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime, timedelta
from pathlib import Path
from typing import NamedTuple

from cryptography import x509
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from tercet_operator.render.credentials import TLS_ENTRIES

RENEWAL_PERIOD = timedelta(days=30)
LIFETIME = timedelta(days=5 * 365)
_CLOCK_SKEW = timedelta(days=1)
_PEM = serialization.Encoding.PEM

SecretData = Mapping[str, bytes]
"""The data of a Secret."""


class _IssuedCertificate(NamedTuple):
    """A certificate, its key and the authority that signed it, in PEM."""

    authority: bytes
    certificate: bytes
    key: bytes


def renewed(entries: SecretData, name: str, now: datetime) -> dict[str, bytes]:
    """The next certificate takes over, and a new one is made to follow it. What is unusable is replaced."""
    current, following = _read(entries, "tls", now), _read(entries, "next", now)
    previous, current = (current, following) if following else (None, current or _issue(name, now))
    following = _issue(name, now)
    return {
        "ca.crt": b"".join(it.authority for it in (previous, current, following) if it),
        "tls.crt": current.certificate,
        "tls.key": current.key,
        "next.crt": following.certificate,
        "next.key": following.key,
    }


def is_intact(entries: SecretData, now: datetime) -> bool:
    """Whether a Secret of the operator's has both certificates, valid and with their keys and authorities."""
    return all(_read(entries, stem, now) for stem in ("tls", "next"))


def certificate_fault(entries: SecretData, name: str) -> str | None:
    """Why pods with these files would refuse each other, found by making a handshake in memory."""
    if missing := [entry for entry in TLS_ENTRIES if entry not in entries]:
        return f"it lacks {' and '.join(missing)}"
    try:
        client, server = _contexts(entries)
    except ssl.SSLError as error:
        return f"it must hold ca.crt, tls.crt and its tls.key, in PEM and with no passphrase ({error.reason})"
    to_server, to_client = ssl.MemoryBIO(), ssl.MemoryBIO()
    ends = (
        client.wrap_bio(to_client, to_server, server_hostname=name),
        server.wrap_bio(to_server, to_client, server_side=True),
    )
    try:
        for end in ends * 3:
            with suppress(ssl.SSLWantReadError):
                end.do_handshake()
    except ssl.SSLError as error:
        cause = getattr(error, "verify_message", error.reason)
        return f"it must be valid for {name}, as a server and as a client ({cause})"
    return None


def _contexts(entries: SecretData) -> list[ssl.SSLContext]:
    contexts = [ssl.SSLContext(side) for side in (ssl.PROTOCOL_TLS_CLIENT, ssl.PROTOCOL_TLS_SERVER)]
    with tempfile.TemporaryDirectory() as folder:  # The ssl module reads a key only from a file.
        authority, chain, key = files = [Path(folder, entry) for entry in TLS_ENTRIES]
        for file in files:
            file.write_bytes(entries[file.name])
        for context in contexts:
            context.verify_mode = ssl.CERT_REQUIRED
            context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
            context.load_verify_locations(authority)
            context.load_cert_chain(chain, key, password="")
    return contexts


def _read(entries: SecretData, stem: str, now: datetime) -> _IssuedCertificate | None:
    """None unless it can serve until the next renewal."""
    try:
        certificate = x509.load_pem_x509_certificate(entries[f"{stem}.crt"])
        key = serialization.load_pem_private_key(entries[f"{stem}.key"], None)
        authorities = x509.load_pem_x509_certificates(entries["ca.crt"])
        (authority,) = (it for it in authorities if it.subject == certificate.issuer)
        certificate.verify_directly_issued_by(authority)
    except (KeyError, ValueError, TypeError, InvalidSignature):
        return None
    valid = certificate.not_valid_before_utc <= now < certificate.not_valid_after_utc - RENEWAL_PERIOD
    if not valid or key.public_key() != certificate.public_key():
        return None
    return _IssuedCertificate(authority.public_bytes(_PEM), entries[f"{stem}.crt"], entries[f"{stem}.key"])


def _issue(name: str, now: datetime) -> _IssuedCertificate:
    authority_key, key = (ec.generate_private_key(ec.SECP256R1()) for _ in range(2))
    # Verifiers find an authority by its name, so the three in `ca.crt` must not share one.
    issuer = _common_name(f"Tercet authority {secrets.token_hex(8)}")

    def sign(subject: x509.Name, own: ec.EllipticCurvePrivateKey, *extensions: x509.ExtensionType) -> bytes:
        is_authority = own is authority_key
        builder = x509.CertificateBuilder(
            issuer, subject, own.public_key(), x509.random_serial_number(), now - _CLOCK_SKEW, now + LIFETIME
        )
        usage = x509.KeyUsage(not is_authority, False, False, False, False, is_authority, False, False, False)
        for extension in (x509.BasicConstraints(is_authority, 0 if is_authority else None), usage):
            builder = builder.add_extension(extension, critical=True)
        for other in (
            x509.SubjectKeyIdentifier.from_public_key(own.public_key()),
            x509.AuthorityKeyIdentifier.from_issuer_public_key(authority_key.public_key()),
            *extensions,
        ):
            builder = builder.add_extension(other, critical=False)
        return builder.sign(authority_key, hashes.SHA256()).public_bytes(_PEM)

    uses = x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH, ExtendedKeyUsageOID.CLIENT_AUTH])
    return _IssuedCertificate(
        sign(issuer, authority_key),
        sign(
            _common_name("Tercet pool member"), key, x509.SubjectAlternativeName([x509.DNSName(name)]), uses
        ),
        key.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()),
    )


def _common_name(text: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, text)])
