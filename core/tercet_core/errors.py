"""Errors that a user can act on.

The command prints such an error's message with no traceback and exits with its code. The operator reads
that code from a failed container to name the cause, so the codes must not change.
"""

import re
from collections.abc import Sequence

FieldPath = Sequence[str | int]
"""The keys and list indexes that lead to a field of a manifest."""


class TercetError(Exception):
    """A problem that the user must fix. The message names the cause and the fix."""

    exit_code = 1


class ManifestError(TercetError):
    """A manifest or settings file cannot be read, or is invalid."""

    exit_code = 2


class FieldError(ManifestError):
    """One field of a manifest is invalid. It prints as `spec.models[0].name: message; fix`."""

    def __init__(self, path: FieldPath, message: str, fix: str = "") -> None:
        text = f"{message}; {fix}" if fix else message
        super().__init__(f"{format_path(path)}: {text}" if path else text)
        self.path = path
        self.message = message


class ModelNotFoundError(TercetError):
    """A model's files are unavailable: no such model, no access to it, or no network."""

    exit_code = 3


class UnsupportedModelError(TercetError):
    """A model's files are damaged, or use a feature that the engine lacks."""

    exit_code = 4


class NotEnoughMemoryError(TercetError):
    """The weights and the KV cache do not fit."""

    exit_code = 5


class MissingBackendError(TercetError):
    """The back end that a worker's AcceleratorClass names is not installed."""

    exit_code = 6


class EmptyCacheError(ModelNotFoundError):
    """The claim for model files holds nothing, and the fetch Job may not write to it."""

    exit_code = 7


def format_path(path: FieldPath) -> str:
    """As in `spec.models[0].name`. An unusual key is quoted, so that an error stays on one line."""
    steps = [
        f".{step}" if isinstance(step, str) and re.fullmatch(r"[\w$-]{1,80}", step) else f"[{step!r:.80}]"
        for step in path
    ]
    return "".join(steps).removeprefix(".")
