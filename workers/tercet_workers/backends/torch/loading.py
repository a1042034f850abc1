"""Puts the back end together for a CPU or for a GPU."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch

from tercet_core.errors import NotEnoughMemoryError, TercetError
from tercet_core.shape import ModelShape
from tercet_proto.keys import PAGE_TOKENS
from tercet_workers.backends.base import Backend, BackendConfig, NumberFormat, Row, Sampling
from tercet_workers.backends.checkpoint import read_checkpoint
from tercet_workers.backends.torch.backend import TorchBackend
from tercet_workers.backends.torch.cache import DTYPES, TorchKvCache
from tercet_workers.backends.torch.checks import StepLimits
from tercet_workers.backends.torch.cuda_graphs import BATCH_SIZES, DecodeGraphs, Recorder, cuda_recorder
from tercet_workers.backends.torch.model import TorchDecoder
from tercet_workers.backends.torch.operators import Operators
from tercet_workers.backends.torch.plain_operators import PlainOperators
from tercet_workers.backends.torch.weights import WeightLoader

_LEAST_CAPABILITY = (8, 0)  # The first with bf16 tensor cores.


@dataclass(frozen=True, slots=True)
class TorchTarget:
    """The choices that differ between a CPU and a GPU."""

    description: str
    device: torch.device
    dtype: torch.dtype
    """The dtype of matrices and of their inputs."""
    operators: Callable[[ModelShape], Operators]
    step_tokens: int
    record: Recorder | None = None


def load(config: BackendConfig) -> Backend:
    """The back end for a CPU. It computes in f32, since most CPUs multiply bf16 slowly."""
    threads = "1 thread" if config.threads == 1 else f"{config.threads} threads"
    target = TorchTarget(f"torch (cpu, {threads})", torch.device("cpu"), torch.float32, PlainOperators, 1024)
    return assemble(config, target)


def load_cuda(config: BackendConfig) -> Backend:
    name = _require_gpu()
    from triton.runtime import driver

    from tercet_workers.backends.torch.triton_operators import TritonOperators

    device = torch.device("cuda")
    shared = driver.active.utils.get_device_properties(torch.cuda.current_device())["max_shared_mem"]
    operators = partial(TritonOperators, kv_dtype=DTYPES[_kv_format(config)], shared_bytes=shared)
    target = TorchTarget(f"torch ({name})", device, torch.bfloat16, operators, 4096, cuda_recorder())
    try:
        backend = assemble(config, target)
        warm_up(backend, config)
    except torch.OutOfMemoryError:
        raise _no_room(config, target) from None
    return backend


def assemble(config: BackendConfig, target: TorchTarget) -> Backend:
    if config.weight_format != "bf16":
        raise TercetError(
            f"weights is {config.weight_format}, but the torch back end holds only bf16; "
            "leave it out, or choose the accelerator cpu"
        )
    shape, kv_format = config.shape, _kv_format(config)
    stored = read_checkpoint(config.weight_files, shape)
    torch.set_num_threads(config.threads)
    try:
        cache = TorchKvCache(shape, config.pages, kv_format, target.device)
    except RuntimeError as error:
        if "allocate" not in str(error):  # PyTorch has no class for this error on a CPU.
            raise
        raise _no_room(config, target) from None
    operators = PlainOperators(shape) if shape.latent else target.operators(shape)  # It has no kernels.
    model = TorchDecoder(shape, WeightLoader.of(stored, target.dtype, target.device), cache, operators)
    graphs = None
    if target.record and model.can_be_recorded:
        graphs = DecodeGraphs(model, config.max_context, target.record)
    limits = StepLimits(
        config.max_context, shape.vocabulary_size, config.pages, target.step_tokens, BATCH_SIZES[-1]
    )
    return TorchBackend(model, graphs, limits, target.description)


def warm_up(backend: Backend, config: BackendConfig) -> None:
    """Run the largest step, so that no request waits for the compiler or is the first to lack memory."""
    blank = backend.export_page(0)
    length = min(PAGE_TOKENS, config.max_context)
    count = backend.max_step_tokens // length
    sampling = Sampling(temperature=1, top_p=0.5, top_logprobs=1)
    samples = min(length, backend.max_step_samples // count)
    backend.run([Row([0] * length, 0, length, [0], samples, sampling)] * count)
    backend.import_page(0, blank)


def _require_gpu() -> str:
    if not torch.backends.cuda.is_built():  # type: ignore[no-untyped-call]
        raise TercetError(
            f"the torch-cuda back end needs a GPU, but PyTorch {torch.__version__} was built without CUDA; "
            "use Tercet's CUDA image, install a CUDA build of PyTorch, or choose the accelerator cpu"
        )
    if not torch.cuda.is_available():
        raise TercetError(
            "the torch-cuda back end needs a GPU, but PyTorch finds none; check the NVIDIA driver, "
            "the device plugin and CUDA_VISIBLE_DEVICES, or choose the accelerator cpu"
        )
    name = torch.cuda.get_device_name()
    if torch.cuda.get_device_capability() < _LEAST_CAPABILITY:
        raise TercetError(f"the torch-cuda back end needs an Ampere GPU or a later one, not {name}")
    return name


def _kv_format(config: BackendConfig) -> NumberFormat:
    name = "bf16" if config.kv_format == "auto" else config.kv_format
    if name not in DTYPES:
        raise TercetError(f"kvCache.format is {name}, but the torch back end holds {', '.join(DTYPES)}")
    return name


def _no_room(config: BackendConfig, target: TorchTarget) -> NotEnoughMemoryError:
    weights = config.shape.parameters * target.dtype.itemsize
    kv = config.pages * PAGE_TOKENS * config.shape.kv_values_per_token * DTYPES[_kv_format(config)].itemsize
    return NotEnoughMemoryError(
        f"{target.description} has no room for {weights >> 20:,} MiB of weights, {kv >> 20:,} MiB of KV "
        "cache and a step's activations; use a smaller kvCache.hot.size, maxContext or model"
    )
