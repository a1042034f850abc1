"""Issues and renews a pool's certificate, and checks one that a user provides.

Each certificate has an authority of its own, whose key is never stored. The Secret holds the current
certificate and the next one, and `ca.crt` trusts both and the previous one. So pods that see a renewal at
different times still accept each other, and a leaked key is useless two renewals later. Because renewal is
what retires a key, certificates can be valid for years, and a pool goes on serving while no operator runs.
"""

import secrets
import ssl
import tempfile
from collections.abc import Mapping
from datetime import datetime, timedelta
from pathlib import Path
from typing import NamedTuple

from cryptography import x509
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from tercet_core.runtime.tls import TLS_FILES, handshake_in_memory, tls_contexts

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
    """The Secret's data after a renewal, in which the next certificate becomes the current one."""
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
    """Why pods with these files would refuse each other, if they would."""
    if missing := [entry for entry in TLS_FILES if entry not in entries]:
        return f"it lacks {' and '.join(missing)}"
    try:
        with tempfile.TemporaryDirectory() as folder:  # The ssl module reads a key only from a file.
            for entry in TLS_FILES:
                Path(folder, entry).write_bytes(entries[entry])
            client, server = tls_contexts(Path(folder))
    except ssl.SSLError as error:
        return f"it must hold ca.crt, tls.crt and its tls.key, in PEM and with no passphrase ({error.reason})"
    try:
        handshake_in_memory(client, server, name)
    except ssl.SSLError as error:
        cause = getattr(error, "verify_message", error.reason)
        return f"it must be valid for {name}, as a server and as a client ({cause})"
    return None


def _read(entries: SecretData, stem: str, now: datetime) -> _IssuedCertificate | None:
    """The certificate in `<stem>.crt`, or None if it is damaged or would expire before the next renewal."""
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
    host = x509.SubjectAlternativeName([x509.DNSName(name)])
    certificate = sign(_common_name("Tercet pool member"), key, host, uses)
    private = key.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    return _IssuedCertificate(sign(issuer, authority_key), certificate, private)


def _common_name(text: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, text)])
