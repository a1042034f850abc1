"""The routing row's trace over four vLLM servers and two gateways: with the servers' KV events, and without.

A hit rate does not depend on the weights, so the servers run a small random model with the run's tokenizer.
"""

import json
import os
import secrets
import sys
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager
from statistics import mean

from compare import servers
from compare.measurement import TERCET, Measurement, Target, against_best
from compare.probes import complete
from compare.routing import LOAD, PAGES, WORKERS, one_cache_hits, replay, sample_trace
from compare.run import BenchRun
from tercet.bench.prompts import random_tokens
from tercet.bench.request import BenchRequest
from tercet.bench.workloads import trace_requests
from tercet.common.traces.trace import TrafficTrace
from tercet.local.models import plugin_folder
from tercet.local.ports import free_ports
from tercet.local.processes import ApiOptions, ProcessSpec, plan_processes
from tercet_core.engines.driver import ModelFacts, read_size
from tercet_core.manifest import parse_pool
from tercet_core.resources.accelerator import builtin_accelerators
from tercet_core.settings.process import SETTINGS_VARIABLE, Settings
from tercet_proto.keys import PAGE_TOKENS

GATEWAYS = 2
_SMALL = {
    **dict.fromkeys(("num_hidden_layers", "num_attention_heads", "num_key_value_heads"), 1),
    **dict.fromkeys(("hidden_size", "head_dim", "intermediate_size"), 64),
}
_ARGS = (
    *("--enforce-eager", "--distributed-executor-backend=uni", "--max-num-seqs=16"),
    *("--load-format=dummy", f"--hf-overrides={json.dumps(_SMALL)}"),
    f"--num-gpu-blocks-override={PAGES + 1}",  # vLLM keeps one block empty.
)
_TERCET = (sys.executable, "-P", "-m", "tercet")
_WITHOUT_REPORTS = (
    *(sys.executable, "-P", "-c"),
    "import runpy; from tercet_gateway.clients.vllm import cache_reports; "
    "cache_reports.PATH = '/v1/absent'; runpy.run_module('tercet', run_name='__main__')",
)
"""To these gateways the servers have no reports, so one set of servers serves both sides."""
_WORK = "Mooncake, 4 vLLM servers, 2 gateways: hit rate"
_PACE_REQUESTS = 8


def measure(run: BenchRun) -> Iterator[Measurement]:
    trace = sample_trace(run)
    tokens = sum(entry.prompt_tokens for entry in trace.entries)

    def hit_rate(gateways: Sequence[servers.Server], requests: Sequence[BenchRequest]) -> list[float]:
        return [100 * sum(it.cached_tokens for it in replay(gateways, requests)) / tokens]

    with _vllm_servers(run) as settings:
        with _gateways(run, settings, _TERCET) as gateways:
            seconds = len(trace.entries) * _mean_request_seconds(gateways[0], trace) / len(run.cores) / LOAD
            speed = trace.entries[-1].arrival / seconds
            requests = list(trace_requests(trace, 0, speed))
            ours = {TERCET: hit_rate(gateways, requests)}
        one = {"one cache": [100 * one_cache_hits(requests, WORKERS * PAGES) / tokens]}
        details = {"requests": len(requests), "prompt_tokens": tokens, "seconds": seconds}
        yield against_best(_WORK, "% of tokens", ours | one, Target(0.9), details=details)
        with _gateways(run, settings, _WITHOUT_REPORTS) as gateways:
            estimate = hit_rate(gateways, list(trace_requests(trace, 1, speed)))  # No prompt is cached yet.
        yield against_best(_WORK, "% of tokens", ours | {"each gateway's own estimate": estimate})


def _mean_request_seconds(gateway: servers.Server, trace: TrafficTrace) -> float:
    """Of a request with the trace's mean lengths and no hit, once each server has had one."""
    prompt = round(mean(it.prompt_tokens for it in trace.entries))
    output = round(mean(it.output_tokens for it in trace.entries))
    times = []
    for number in range(WORKERS + _PACE_REQUESTS):
        began = time.monotonic()
        complete(gateway, random_tokens(number, prompt), max_tokens=output, ignore_eos=True)
        times.append(time.monotonic() - began)
    return mean(times[WORKERS:])


@contextmanager
def _vllm_servers(run: BenchRun) -> Iterator[Settings]:
    """Starts the servers that `tercet up` would, and yields the settings of its one gateway."""
    spec = {
        "engine": "vllm",
        "models": [{"name": servers.MODEL, "source": str(run.folder), "maxContext": servers.CONTEXT}],
        "vllm": {"blockSize": PAGE_TOKENS, "args": list(_ARGS)},
        "prefill": {"replicas": 0},
        "decode": {"replicas": WORKERS, "threads": 1},
        "gateway": {"queue": {"maxWait": "1h"}},
    }
    head = {"apiVersion": "tercet.dev/v1alpha1", "kind": "InferencePool", "metadata": {"name": "bench"}}
    pool, accelerators, program = parse_pool({**head, "spec": spec}), builtin_accelerators(), run.peer("vllm")
    with ExitStack() as stack:
        plan = plan_processes(
            pool,
            accelerators,
            api=ApiOptions(),
            secret=secrets.token_urlsafe(32),
            free_ports=free_ports(stack),
            cpus=len(run.cores),
            state_dir=stack.enter_context(run.state_folder()),
            model_facts=ModelFacts.read([run.folder]),
            sizes=[read_size(run.folder)],
            environment={"PATH": f"{program.parent}{os.pathsep}{os.environ['PATH']}"},
            plugin_dir=stack.enter_context(plugin_folder(pool, accelerators)),
        )
        with ThreadPoolExecutor(WORKERS) as threads:
            list(threads.map(stack.enter_context, (_vllm(run, it) for it in plan.workers)))
        yield plan.gateway.settings


def _vllm(run: BenchRun, spec: ProcessSpec) -> AbstractContextManager[servers.Server]:
    assert spec.program
    return servers.serving(
        run, f"vLLM {spec.name}", spec.program.command, spec.settings.port, env=spec.program.env
    )


@contextmanager
def _gateways(run: BenchRun, settings: Settings, tercet: Sequence[str]) -> Iterator[list[servers.Server]]:
    def start() -> AbstractContextManager[servers.Server]:
        port = servers.free_port()
        own = settings.model_copy(update={"port": port, "metrics_port": servers.free_port()})
        command, env = [*tercet, "run", "gateway"], {SETTINGS_VARIABLE: own.to_json()}
        return servers.serving(run, "gateway", command, port, ready="/readyz", env=env)

    with ExitStack() as stack:
        yield [stack.enter_context(start()) for _ in range(GATEWAYS)]
