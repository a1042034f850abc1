"""Errors that a user can act on.

The command prints such an error's message with no traceback and exits with its code. The operator reads
that code from a failed container to name the cause, so the codes must not change.
"""


class TercetError(Exception):
    """Something to put right outside the program. The message names the cause and the fix."""

    exit_code = 1


class ManifestError(TercetError):
    """A manifest or settings file cannot be read, or is invalid."""

    exit_code = 2


class ModelNotFoundError(TercetError):
    """A model's files cannot be had: no such model, no access to it, or no network."""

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
