"""The settings that each peer is tried with. A row runs all that are listed for it, and takes the best."""

from contextlib import AbstractContextManager

from compare.run import Run
from compare.servers import Server, vllm

_FRESH = "--no-cache-prompt"
_ATTENTION = ("-fa on", "-fa off")

LLAMA_ONE = [f"-np 1 -c 1024 {it} {_FRESH}" for it in _ATTENTION]
LLAMA_DEEP = [f"-np 1 -c 2304 {it}" for it in _ATTENTION]
LLAMA_PREFILL = LLAMA_ONE
LLAMA_INTERFERENCE = [f"-np 5 -c 10240 -b {size} -ub {size} -fa on {_FRESH}" for size in (64, 256, 2048)]
LLAMA_TRACE = [f"-np 16 -c 16384 -fa on {_FRESH}"]


def llama_streams(streams: int) -> list[str]:
    return [f"-np {streams} -c {streams * 256} {it} {_FRESH}" for it in _ATTENTION]


def best_vllm(run: Run) -> AbstractContextManager[Server]:
    return vllm(run, "--dtype float32 --no-enable-prefix-caching")
