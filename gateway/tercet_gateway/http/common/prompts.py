"""Reads a field that holds text or token ids, or a list of either."""

from pydantic import PlainValidator

from tercet_gateway.text.model import Prompt


def prompts_validator(most: int) -> PlainValidator:
    """Reads one prompt or a list of them, as a list."""

    def read(value: object) -> list[Prompt]:
        if _is_prompt(value):
            value = [value]
        if not isinstance(value, list) or len(value) > most or not all(map(_is_prompt, value)):
            raise ValueError(f"must be a string, a list of token ids, or a list of up to {most} of those")
        return value

    return PlainValidator(read)


def _is_prompt(value: object) -> bool:
    return isinstance(value, str) or (isinstance(value, list) and set(map(type, value)) <= {int})
