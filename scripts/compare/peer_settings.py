"""The settings that each peer is tried with. A row runs all that are listed for it, and takes the best."""

from contextlib import AbstractContextManager
from ctypes.util import find_library

from compare.machine import features
from compare.run import BenchRun
from compare.servers import Server, vllm

_FRESH = "--no-cache-prompt"
_PINNED = "--cpu-strict 1 -C {mask}"
_FLASH = f"-fa on {_PINNED}"
_PLAIN = f"-fa off {_PINNED}"
_UNPINNED = "-fa on"
_ONE_PROCESS = "--distributed-executor-backend uni"
"""By default vLLM's engine spins in a process of its own, on the cores that its worker needs."""

LLAMA_ONE = [f"-np 1 -c 1024 {it} {_FRESH}" for it in (_FLASH, _PLAIN, _UNPINNED)]
LLAMA_DEEP = [f"-np 1 -c 2304 {it}" for it in (_FLASH, _PLAIN)]
LLAMA_INTERFERENCE = [f"-np 5 -c 10240 -b {size} -ub {size} {_FLASH} {_FRESH}" for size in (64, 256, 2048)]
# Without -kvu, a step is split wherever the busy slots are not neighbours.
LLAMA_TRACE = [f"-np 16 -c 8192 {it} {_FLASH} {_FRESH}" for it in ("-no-kvu", "-kvu -b 64 -ub 64")]


def llama_streams(streams: int) -> list[str]:
    """With several streams, `-fa off` is a quarter slower. With a slot for each, `-kvu` gains nothing."""
    return [f"-np {streams} -c {streams * 256} {it} {_FRESH}" for it in (_FLASH, _UNPINNED)]


def best_vllm(run: BenchRun) -> AbstractContextManager[Server]:
    """One setting, since each takes minutes to compile. It asks for these libraries to be preloaded."""
    dtype = "bfloat16" if any("bf16" in it for it in features()) else "float32"
    openmp = run.peer("vllm").parent.parent.glob("lib/libiomp5.so")
    preload = filter(None, (find_library("tcmalloc_minimal"), *map(str, openmp)))
    settings = f"--dtype {dtype} --no-enable-prefix-caching {_ONE_PROCESS} {run.vllm_args}".strip()
    variables = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "OMP_NUM_THREADS": str(len(run.cores))}
    return vllm(run, settings, env={"LD_PRELOAD": ":".join(preload), **variables})
