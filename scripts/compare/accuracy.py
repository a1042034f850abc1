"""What 8-bit weights cost: the KL divergence of each engine's next token from that with its own bf16.

Both read the same tokens of Tercet's manual and source, and are scored at the same positions by the same
function. llama.cpp's probabilities are those that `llama-perplexity` saves.
"""

import subprocess
from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

from compare.measurement import Measurement, Target
from compare.run import BenchRun, RowError
from tercet_core.models.engine_shape import read_shape
from tercet_core.models.files import weight_files
from tercet_proto.keys import PAGE_TOKENS
from tercet_workers.backends.base import BackendConfig, Row, Sampling
from tercet_workers.backends.fused import loading as fused

CHUNK = 512
SCORED = range(CHUNK // 2, CHUNK - 1)
"""The positions of each chunk that `llama-perplexity` scores."""
LIKELIEST = 1000
"""Tokens that are compared one by one. The others count as one."""
TARGET = Target(1.5, at_most=True)

_ROOT = Path(__file__).parents[2]
_TEXTS = (
    "docs/protocol.md",
    "core/tercet_core/models/sizing.py",
    "docs/deploy/vendors.md",
    "core/tercet_core/roles.py",
)
_CHARACTERS_OF_EACH = 3000
_MAGIC = b"_logits_"

Logprobs = dict[int, float]
Chunks = Sequence[Sequence[int]]


def measure(run: BenchRun) -> Iterator[Measurement]:
    text = "\n\n".join((_ROOT / name).read_text()[:_CHARACTERS_OF_EACH] for name in _TEXTS)
    count = run.rounds(6)  # Of chunks, as far as the text goes.
    theirs = None
    if run.has_llama("llama-perplexity") and run.has(lambda: run.gguf("q8_0")):
        (chunks, exact), (again, rounded) = (_llama(run, it, text, count) for it in ("bf16", "q8_0"))
        if chunks != again:
            raise RowError("the two GGUF files have different tokenizers")
        theirs = _divergences(exact, rounded)
    else:
        tokens = Tokenizer.from_file(str(run.folder / "tokenizer.json")).encode(text).ids
        chunks = [tokens[at : at + CHUNK] for at in range(0, len(tokens) - CHUNK + 1, CHUNK)][:count]
    ours = _divergences(_tercet(run, "bf16", chunks), _tercet(run, "int8", chunks))

    value, peer_value = float(ours.mean()), None if theirs is None else float(theirs.mean())
    sides = {"Tercet": ours} | ({} if theirs is None else {"llama.cpp": theirs})
    yield Measurement(
        "weights: int8, mean KL divergence from bf16 (a lower ratio is better)",
        "nats",
        value,
        TARGET,
        peer=None if theirs is None else "llama.cpp Q8_0",
        peer_value=peer_value,
        ratio=value / peer_value if peer_value else None,
        details={"positions": len(ours), "p99": {k: float(np.quantile(v, 0.99)) for k, v in sides.items()}},
    )


def divergence(exact: Logprobs, rounded: Logprobs) -> float:
    """Over the tokens that both list, and all the others as one."""
    pairs = np.exp([(logprob, rounded[token]) for token, logprob in exact.items() if token in rounded])
    p, q = np.vstack([pairs, np.maximum(1 - pairs.sum(axis=0), 1e-7)]).T
    return float((p * np.log(p / q) - p + q).sum())  # In this form, sums that miss 1 slightly do no harm.


def _divergences(exact: Sequence[Logprobs], rounded: Sequence[Logprobs]) -> NDArray[np.float64]:
    return np.array([divergence(*pair) for pair in zip(exact, rounded, strict=True)])


def _tercet(run: BenchRun, weights: str, chunks: Chunks) -> list[Logprobs]:
    pages, sampling = range(CHUNK // PAGE_TOKENS), Sampling(top_logprobs=LIKELIEST)
    files, shape = weight_files(run.folder), read_shape(run.folder)
    config = BackendConfig(files, shape, CHUNK, len(pages), len(run.cores), weight_format=weights)
    with closing(fused.load(config)) as backend:
        rows = (Row(chunk, 0, SCORED.stop, pages, len(SCORED), sampling) for chunk in chunks)
        return [dict(sample.top) for row in rows for sample in backend.run([row])[0]]


def _llama(run: BenchRun, weights: str, text: str, count: int) -> tuple[Chunks, list[Logprobs]]:
    log = run.out / "logs" / f"{run.model}-perplexity-{weights}.log"
    log.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory() as folder, log.open("w") as output:
        source, saved = Path(folder, "text"), Path(folder, "logits")
        source.write_text(text)
        command = [
            *(run.llama("llama-perplexity"), "-m", run.gguf(weights), "-f", source, "-t", len(run.cores)),
            *("-c", CHUNK, "-b", CHUNK, "--chunks", count, "--no-escape", "--save-all-logits", saved),
        ]
        failed = subprocess.run(list(map(str, command)), stdout=output, stderr=output, check=False).returncode
        if failed or not saved.is_file():
            raise RowError(f"llama-perplexity failed; see {log}")
        return _read_logits(saved.read_bytes())


def _read_logits(data: bytes) -> tuple[Chunks, list[Logprobs]]:
    """Three sizes, the tokens, and for each position log probabilities as 16-bit steps above a floor."""
    length, vocabulary, count = np.frombuffer(data, "<i4", 3, len(_MAGIC)).tolist()
    row = np.dtype([("scale", "<f4"), ("floor", "<f4"), ("steps", "<u2", vocabulary + vocabulary % 2)])
    first_token = len(_MAGIC) + 3 * 4
    first_row = first_token + 4 * count * length
    if not data.startswith(_MAGIC) or len(data) != first_row + count * len(SCORED) * row.itemsize:
        raise RowError("this llama-perplexity saves its logits in a format that is not known")
    positions = []
    for scale, floor, steps in np.frombuffer(data, row, offset=first_row):
        top = np.argsort(steps, kind="stable")[-LIKELIEST:]
        top = top[steps[top] > 0]  # 0 stands for anything at or below the floor.
        positions.append(dict(zip(top.tolist(), (floor + scale * steps[top]).tolist(), strict=True)))
    return np.frombuffer(data, "<i4", count * length, first_token).reshape(count, length).tolist(), positions
