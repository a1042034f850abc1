"""Reads a pool's certificate for mutual TLS from its folder, and explains why a peer would refuse it."""

import ssl
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from tercet_core.errors import TercetError

TLS_FILES = ("ca.crt", "tls.crt", "tls.key")
_FAULTS = {
    "certificate has expired": "has expired",
    "certificate is not yet valid": "is not valid yet",
    "hostname": "is for the wrong name",
    "unable to get local issuer": "is from an unknown authority",
    "self signed": "is from an unknown authority",
    "self-signed": "is from an unknown authority",
    "signature failure": "is from an unknown authority",
    "certificate purpose": "does not allow both server and client use",
}
"""Plain descriptions, keyed by a part of the error message of OpenSSL or of gRPC's BoringSSL."""


@dataclass(frozen=True, slots=True)
class PoolCertificate:
    """The certificate that every pod of a pool presents, both as a server and as a client."""

    name: str
    authority: bytes
    chain: bytes
    key: bytes = field(repr=False)
    client: ssl.SSLContext = field(compare=False)
    server: ssl.SSLContext = field(compare=False)

    def fault(self) -> str | None:
        """Why another member with these same files would refuse the certificate, if it would.

        A server that refuses a client's certificate only closes the connection, so the client checks its own.
        """
        try:
            handshake_in_memory(self.client, self.server, self.name)
        except ssl.SSLError as error:
            return certificate_fault(str(error)) or f"is refused ({error.reason})"
        return None


def certificate_fault(message: str) -> str | None:
    """What a failed handshake's message says of the certificate, in words that follow "the certificate"."""
    return next((fault for part, fault in _FAULTS.items() if part in message.lower()), None)


def read_certificate(folder: Path, name: str, known: PoolCertificate | None = None) -> PoolCertificate:
    """Returns `known` itself if the files have not changed. Raises TercetError."""
    files = [folder / entry for entry in TLS_FILES]
    try:
        while True:
            authority, chain, key = contents = [file.read_bytes() for file in files]
            if known and [known.authority, known.chain, known.key] == contents:
                return known
            client, server = tls_contexts(folder)
            # A renewal between two of the reads would pair one certificate with another's key.
            if contents == [file.read_bytes() for file in files]:
                return PoolCertificate(name, authority, chain, key, client, server)
    except ssl.SSLError as error:
        raise TercetError(
            f"{folder} must hold ca.crt, tls.crt and its tls.key, in PEM and with no passphrase "
            f"({error.reason or error.strerror})"
        ) from None
    except OSError as error:
        raise TercetError(f"cannot read {error.filename} for mutual TLS: {error.strerror}") from None


def tls_contexts(folder: Path) -> tuple[ssl.SSLContext, ssl.SSLContext]:
    """A client's and a server's context, which both require the peer's certificate."""
    authority, chain, key = (folder / entry for entry in TLS_FILES)
    contexts = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    for context in contexts:
        context.verify_mode = ssl.CERT_REQUIRED
        context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN  # As in gRPC, ca.crt need not hold a root.
        context.load_verify_locations(authority)
        context.load_cert_chain(chain, key, password="")
    return contexts


def handshake_in_memory(client: ssl.SSLContext, server: ssl.SSLContext, name: str) -> None:
    """Raises SSLError if either side refuses the other's certificate."""
    to_server, to_client = ssl.MemoryBIO(), ssl.MemoryBIO()
    sides = (
        client.wrap_bio(to_client, to_server, server_hostname=name or None),
        server.wrap_bio(to_server, to_client, server_side=True),
    )
    for side in sides * 3:
        with suppress(ssl.SSLWantReadError):
            side.do_handshake()
