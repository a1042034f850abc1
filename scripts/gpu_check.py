"""Checks and times the torch back end on a GPU, with random weights and no network.

Exits with 1 if an answer is wrong. A missed speed target is only reported. See docs/deploy/hardware.md.
"""

import argparse
import os
import statistics
import sys
import tempfile
import time
from array import array
from collections.abc import Callable, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

if "--tiny" in sys.argv:
    os.environ["TRITON_INTERPRET"] = "1"  # Read when Triton is imported, which transformers may do.

import torch
import transformers
from torch import Tensor

from tercet_core.models.engine_shape import read_shape
from tercet_proto.encodings import convert
from tercet_proto.keys import PAGE_TOKENS
from tercet_workers.backends.base import Backend, BackendConfig, Row, Sampling
from tercet_workers.backends.fused import loading as fused
from tercet_workers.backends.torch import loading

Config = dict[str, Any]

ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500_000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}
_SIZES = "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads"
LLAMA_8B: Config = dict(zip(_SIZES.split(), (128_256, 4096, 14_336, 32, 32, 8), strict=True))
SMALL: Config = dict(zip(_SIZES.split(), (4096, 1024, 2048, 4, 8, 2), strict=True), initializer_range=0.04)
TINY: Config = dict(zip(_SIZES.split(), (320, 64, 96, 1, 2, 1), strict=True), initializer_range=0.15)
DIVERGENCE = 0.003


class GpuSetup(NamedTuple):
    """The device, models and sizes for one run of the check."""

    device: str
    load: Callable[[BackendConfig], Backend]
    large: Config
    small: Config
    prompt: int
    """Tokens in the prompt whose prefill is timed."""
    context: int
    """Tokens before decoding begins."""
    steps: int
    batches: Sequence[int]
    matrix_side: int
    repeats: int


def load_interpreted(config: BackendConfig) -> Backend:
    """The GPU's kernels and static buffers on a CPU, with each graph's step run afresh."""
    from tercet_workers.backends.torch.triton_operators import TritonOperators

    cpu = torch.device("cpu")
    operators = partial(TritonOperators, kv_dtype=torch.float32, shared_bytes=227 << 10)  # An H100's.
    target = loading.TorchTarget("torch (interpreted)", cpu, torch.float32, operators, 64, lambda step: step)
    return loading.assemble(config, target)


GPU = GpuSetup("cuda", loading.load_cuda, LLAMA_8B, SMALL, 4096, 300, 128, (1, 32, 256), 8192, 5)
INTERPRETED = GpuSetup("cpu", load_interpreted, TINY, TINY, 8, 34, 1, (1,), 64, 1)


def write_model(folder: Path, sizes: Config, device: str) -> Any:
    torch.manual_seed(0)
    config = transformers.LlamaConfig(**sizes, rope_parameters=dict(ROPE), max_position_embeddings=131_072)
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder, max_shard_size="4GB")
    return model.eval()


def configure(folder: Path, setup: GpuSetup, kv_format: str) -> BackendConfig:
    context = max(setup.prompt, setup.context + setup.steps)
    pages = max(len(pages_of(context)), max(setup.batches) * len(pages_of(setup.context + setup.steps)))
    files = sorted(folder.glob("*.safetensors"))
    return BackendConfig(files, read_shape(folder), context, pages, 1, kv_format)


def pages_of(tokens: int, sequence: int = 0) -> range:
    count = -(-tokens // PAGE_TOKENS)
    return range(sequence * count, (sequence + 1) * count)


def random_tokens(config: BackendConfig) -> Sequence[int]:
    return array("i", torch.randint(config.shape.vocabulary_size, (config.max_context,)).tolist())


def our_logprobs(backend: Backend, tokens: Sequence[int], start: int, ends: Sequence[int]) -> Tensor:
    """The next token's distribution at each end, with a step from each end to the next."""
    sampling, lines = Sampling(top_logprobs=2**30), []
    for begin, end in zip([start, *ends], ends, strict=False):
        [[sampled]] = backend.run([Row(tokens, begin, end, pages_of(end), 1, sampling)])
        lines.append([logprob for _, logprob in sorted(sampled.top)])
    return torch.tensor(lines, dtype=torch.float64)


def their_logprobs(model: Any, tokens: Sequence[int], ends: Sequence[int]) -> Tensor:
    inputs = torch.tensor([list(tokens[: ends[-1]])], device=model.device)
    logits: Tensor = model(inputs).logits[0, [end - 1 for end in ends]]
    return logits.double().log_softmax(-1).cpu()


def divergence(ours: Tensor, exact: Tensor) -> float:
    return float((exact.exp() * (exact - ours)).sum(-1).max())


def verdict(what: str, found: float, limit: float) -> bool:
    print(f"{'pass' if found < limit else 'FAIL'}  {what}: KL divergence {found:.2g}, limit {limit:.2g}")
    return found < limit


def check_handoff(folder: Path, setup: GpuSetup) -> bool:
    model = write_model(folder, setup.small, "cpu").float()
    end, passed = setup.context, []
    sent = (end - 1) // PAGE_TOKENS * PAGE_TOKENS
    config = configure(folder, setup, "auto")
    tokens = random_tokens(config)
    exact = their_logprobs(model, tokens, [end - 1, end])
    for kv_format in ("bf16", "f16", "f32") if setup.device == "cuda" else ("f16",):
        with (
            closing(setup.load(configure(folder, setup, kv_format))) as ours,
            closing(fused.load(config)) as cpu,
        ):
            for name, sender, receiver in (("to", ours, cpu), ("from", cpu, ours)):
                sender.run([Row(tokens, 0, sent, pages_of(sent))])
                for page in pages_of(sent):
                    data = convert(sender.export_page(page), sender.kv_format, receiver.kv_format)
                    sender.import_page(page, bytes(len(sender.export_page(page))))
                    receiver.import_page(page, data)
                found = divergence(our_logprobs(receiver, tokens, sent, [end - 1, end]), exact)
                passed.append(verdict(f"{kv_format} cache {name} fused", found, DIVERGENCE))
    return all(passed)


def check_and_time(folder: Path, setup: GpuSetup) -> bool:
    model = write_model(folder, setup.large, setup.device)
    config = configure(folder, setup, "bf16" if setup.device == "cuda" else "f32")
    tokens, ends = random_tokens(config), [17, setup.context - 1, setup.context, setup.context + 1]
    with closing(setup.load(config)) as backend:
        print(backend.description)
        ours = our_logprobs(backend, tokens, 0, ends)
        time_prefill(backend, config, tokens, setup)
        time_decode(backend, config, tokens, setup, model)
    rounded = their_logprobs(model, tokens, ends)
    exact = their_logprobs(model.float(), tokens, ends)
    # Rounding adds up over many random layers, so allow twice what transformers itself loses in bf16.
    limit = max(DIVERGENCE, 2 * divergence(rounded, exact))
    return verdict("prefill and decode against transformers in f32", divergence(ours, exact), limit)


def seconds(work: Callable[[], object], setup: GpuSetup, calls: int = 1) -> float:
    """The median time of a call, after a round that is not counted."""
    times = []
    for _ in range(1 + setup.repeats):
        start = time.perf_counter()
        for _ in range(calls):
            work()
        if setup.device == "cuda":
            torch.cuda.synchronize()
        times.append((time.perf_counter() - start) / calls)
    return statistics.median(times[1:])


def target(what: str, found: float, wanted: float) -> None:
    print(f"{'met   ' if found >= wanted else 'missed'}  {what}: {found:.2f}, target {wanted:.2f}")


def time_prefill(backend: Backend, config: BackendConfig, tokens: Sequence[int], setup: GpuSetup) -> None:
    shape, count, side = config.shape, setup.prompt, setup.matrix_side
    matrix = torch.randn((side, side), dtype=torch.bfloat16, device=setup.device)
    peak = 2 * side**3 / seconds(lambda: matrix @ matrix.T, setup, calls=50)
    taken = seconds(lambda: backend.run([Row(tokens, 0, count, pages_of(count), 1)]), setup)
    products = 2 * count * (shape.parameters - 2 * shape.vocabulary_size * shape.hidden_size)
    attention = 2 * count**2 * shape.layers * shape.heads * shape.head_size  # The causal half only.
    print(f"matrix products: {peak / 1e12:.3g} TFLOP/s; prefill: {count / taken:,.0f} tokens/s")
    target("prefill's share of the matrix-product rate", (products + attention) / taken / peak, 0.55)


def time_decode(
    backend: Backend, config: BackendConfig, tokens: Sequence[int], setup: GpuSetup, model: Any
) -> None:
    shape, end = config.shape, setup.context + setup.steps
    source = torch.ones(16 * setup.matrix_side**2, device=setup.device)
    bandwidth = source.nbytes / seconds(source.sum, setup, calls=10)
    print(f"memory: {bandwidth / 1e9:,.0f} GB/s read")

    def decode(batch: int) -> float:
        tables = [pages_of(end, sequence) for sequence in range(batch)]
        steps = [[Row(tokens, at, at + 1, pages, 1) for pages in tables] for at in range(setup.context, end)]
        step = seconds(lambda: [backend.run(rows) for rows in steps], setup) / setup.steps
        print(f"decode, batch of {batch}: {step * 1e3:.2f} ms a step, {batch / step:,.0f} tokens/s")
        return step

    def generate(count: int) -> float:
        prompt = torch.tensor([list(tokens[: setup.context])], device=setup.device)
        options = {"min_new_tokens": count, "max_new_tokens": count, "do_sample": False, "pad_token_id": 0}
        return seconds(lambda: model.generate(prompt, **options), setup)

    single, *_ = map(decode, setup.batches)
    weights = (
        shape.parameters - shape.vocabulary_size * shape.hidden_size
    )  # One row of the embedding is read.
    read = 2 * (weights + (setup.context + end) / 2 * shape.kv_values_per_token)
    target("one stream's share of the memory bandwidth", read / single / bandwidth, 0.70)
    theirs = (generate(1 + setup.steps) - generate(1)) / setup.steps
    target("one stream's speed over transformers' generate", theirs / single, 3)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="try the script on a CPU; the times mean nothing")
    setup = INTERPRETED if parser.parse_args().tiny else GPU
    if setup.device == "cuda" and not torch.cuda.is_available():
        parser.error("PyTorch finds no GPU; --tiny runs on a CPU")
    transformers.utils.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as scratch, torch.no_grad():
        passed = [check_handoff(Path(scratch, "small"), setup), check_and_time(Path(scratch, "large"), setup)]
    return int(not all(passed))


if __name__ == "__main__":
    sys.exit(main())
