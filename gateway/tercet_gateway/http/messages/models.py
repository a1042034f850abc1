"""What Anthropic's clients expect in `/v1/models`, beside OpenAI's fields."""

from collections.abc import Sequence
from datetime import UTC, datetime


def model_fields(name: str, created: int, context: int | None) -> dict[str, object]:
    return {
        "type": "model",
        "display_name": name,
        "created_at": datetime.fromtimestamp(created, UTC).isoformat(),
        "lifecycle": "active",
        "max_input_tokens": context,
        "max_tokens": context,
    }


def page_fields(names: Sequence[str]) -> dict[str, object]:
    return {
        "has_more": False,
        "first_id": names[0] if names else None,
        "last_id": names[-1] if names else None,
    }
