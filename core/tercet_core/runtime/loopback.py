"""Tells a local client from a web page.

A page can have its visitor's browser call a port on loopback, and through DNS rebinding read the reply. The
browser then names the page in `Origin`, or the page's domain in `Host`.
"""

import ipaddress
from urllib.parse import urlsplit


def is_loopback(host: str) -> bool:
    try:
        return host.lower() == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def is_local_origin(origin: str) -> bool:
    try:
        return is_loopback(urlsplit(origin).hostname or "")
    except ValueError:
        return False


def is_local_request(host: str | None, origin: str | None) -> bool:
    """Whether the request's `Host` and `Origin` headers are each absent or name this machine."""
    return (host is None or is_local_origin(f"//{host}")) and (origin is None or is_local_origin(origin))
