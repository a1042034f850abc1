"""Finds a back end by the name that an AcceleratorClass gives. Only that one is imported."""

from collections.abc import Callable
from importlib.metadata import EntryPoint, entry_points
from importlib.util import find_spec

from tercet_core.errors import MissingBackendError, TercetError
from tercet_workers.backends.base import Backend, BackendConfig

Loader = Callable[[BackendConfig], Backend]

GROUP = "tercet.backends"
_BUILT_IN = {
    "fused": "tercet_workers.backends.fused.loading:load",
    "torch": "tercet_workers.backends.torch.loading:load",
    "torch-cuda": "tercet_workers.backends.torch.loading:load_cuda",
}
_NEED_PYTORCH = ("torch", "torch-cuda")


def find_backend(name: str) -> Loader:
    """A built-in name cannot be taken over by another package."""
    if name in _NEED_PYTORCH and find_spec("torch") is None:
        raise MissingBackendError(
            f"the back end {name} needs PyTorch; install tercet[torch] or use an image with it"
        )
    entry = EntryPoint(name, _BUILT_IN[name], GROUP) if name in _BUILT_IN else _plug_in(name)
    try:
        loader: Loader = entry.load()
    except (ImportError, AttributeError, OSError) as error:  # OSError: a driver's library is missing.
        raise TercetError(f"cannot load the back end {name} from {entry.value}: {error}") from None
    return loader


def _plug_in(name: str) -> EntryPoint:
    installed = entry_points(group=GROUP)
    matching = {entry.value: entry for entry in installed.select(name=name)}
    if not matching:
        known = ", ".join(sorted({*_BUILT_IN, *installed.names}))
        raise MissingBackendError(f"no back end named {name!r} is installed; there are {known}")
    if len(matching) > 1:
        raise TercetError(f"the back end {name} is both {' and '.join(sorted(matching))}; uninstall one")
    return matching.popitem()[1]
