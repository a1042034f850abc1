"""Which of the user's variables a child of `tercet up` inherits: all but credentials that it does not use.

This module must stay quick to import, as spawn.py must.
"""

from collections.abc import Collection, Mapping

_SECRET_PREFIX = "TERCET_SECRET_"
_CLIENT_KEYS = ("OPENAI_API_KEY", "ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN", "VLLM_API_KEY")
"""A shell that talks to the pool has a tenant's key in one of these."""
_HUB_TOKENS = ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN")


def inherited_by(role: str, environment: Mapping[str, str], secrets: Collection[str] = ()) -> dict[str, str]:
    """`secrets` are the variables of the Secrets that this child's settings name."""
    unused = (*_CLIENT_KEYS, *(_HUB_TOKENS if role == "tools" else ()))
    return {
        name: value
        for name, value in environment.items()
        if name in secrets or not (name in unused or name.startswith(_SECRET_PREFIX))
    }
