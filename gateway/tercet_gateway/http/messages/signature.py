"""A thinking block's signature. It proves nothing, and only carries reasoning that is not displayed."""

import base64

_PREFIX = "tercet:"


def sign(reasoning: str) -> str:
    return _PREFIX + base64.b64encode(reasoning.encode()).decode()


def reasoning_in(signature: str) -> str:
    """Another server's signature holds nothing that can be read here."""
    if not signature.startswith(_PREFIX):
        return ""
    try:
        return base64.b64decode(signature.removeprefix(_PREFIX)).decode()
    except ValueError:
        return ""
