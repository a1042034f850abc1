"""Sends load to a row's servers with `tercet bench`'s client, and checks that each did equal work."""

import signal
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, TypeVar

import uvloop

from compare import peer_settings, servers
from compare.measurement import TERCET
from compare.run import BenchRun, RowError
from tercet.bench.client import BenchClient
from tercet.bench.request import BenchRequest, RequestRecord
from tercet.bench.senders import run_concurrent
from tercet.bench.workloads import uniform_requests

T = TypeVar("T")

_SETTLE_SECONDS = 0.2


class ServerSet(ExitStack):
    """The servers that one row compares. They take load one at a time.

    They stop on exit, except vLLM, which is slow to start and so also serves later rows.
    """

    def __init__(self, run: BenchRun) -> None:
        super().__init__()
        self._run = run
        self._servers: dict[str, servers.Server] = {}
        self._frozen: set[str] = set()
        self._seeds: Counter[str] = Counter()
        self._timed_seconds = self._idle_cpu_seconds = 0.0

    @property
    def names(self) -> list[str]:
        return list(self._servers)

    def server(self, name: str) -> servers.Server:
        return self._servers[name]

    def add_tercet(
        self, spec: Mapping[str, Any] = servers.TOGETHER, *, name: str = TERCET, **model: Any
    ) -> None:
        spec = {**spec, "decode": {**spec["decode"], "kvCache": {"hot": {"size": "1Gi"}}}}
        self._servers[name] = self.enter_context(servers.tercet(self._run, spec, name=name, **model))

    def add_llama(self, choices: Iterable[str], weights: str = "bf16") -> list[str]:
        """Returns their names: none if llama.cpp was not supplied."""
        before = len(self._servers)
        mask = f"{sum(1 << core for core in self._run.cores):x}"
        for choice in choices if self._run.has_llama(weights=weights) else ():
            settings = choice.format(mask=mask)
            server = self.enter_context(servers.llama_server(self._run, settings, weights=weights))
            self._servers[server.name] = server
        return self.names[before:]

    def add_vllm(self) -> None:
        """vLLM spins for a second after each request, so it is stopped between its turns."""
        if self._run.has("vllm"):
            server = self._run.keep("vllm", partial(peer_settings.best_vllm, self._run))
            self._servers[server.name] = server
            self._frozen.add(server.name)
            server.send(signal.SIGSTOP)

    def seed(self, name: str) -> object:
        """A seed that is new to this server, so nothing is cached. All servers get the same sequence."""
        self._seeds[name] += 1
        return self._seeds[name]

    def turn(self, name: str, load: Callable[[BenchClient], Awaitable[T]]) -> T:
        server = self._servers[name]
        others = [it for it in self._servers.values() if it is not server]

        async def loaded() -> T:
            async with server.client() as client:
                return await load(client)

        if name in self._frozen:
            server.send(signal.SIGCONT)
        idle, started = sum(it.cpu_seconds() for it in others), time.monotonic()
        try:
            return uvloop.run(loaded())
        finally:
            self._timed_seconds += time.monotonic() - started
            self._idle_cpu_seconds += sum(it.cpu_seconds() for it in others) - idle
            if name in self._frozen:
                time.sleep(_SETTLE_SECONDS)  # Frozen amid a call between its processes, it would time out.
                server.send(signal.SIGSTOP)

    def send(
        self, name: str, requests: Iterable[BenchRequest], *, cached: bool = False
    ) -> list[RequestRecord]:
        """Sends all the requests at once."""
        batch = list(requests)
        records = self.turn(name, partial(run_concurrent, requests=batch, concurrency=len(batch)))
        check(name, batch, records, cached=cached)
        return records

    def uniform(self, name: str, streams: int, prompt_tokens: int, output_tokens: int) -> list[RequestRecord]:
        return self.send(name, uniform_requests(self.seed(name), streams, prompt_tokens, output_tokens))

    def warm_up(self, streams: int = 1, prompt_tokens: int = 40) -> None:
        for name in self._servers:
            self.uniform(name, streams, prompt_tokens, 3)

    def details(self) -> dict[str, Any]:
        return {"cores_used_by_idle_servers": round(self._idle_cpu_seconds / self._timed_seconds, 4)}


def check(
    name: str,
    requests: Sequence[BenchRequest],
    records: Sequence[RequestRecord],
    *,
    cached: bool = False,
    failures_count: bool = False,
) -> None:
    """Fails unless the server's own usage shows the token counts that were asked for, and no cache hit."""
    for request, record in zip(requests, records, strict=False):
        if not record.ok:
            if failures_count:
                continue
            raise RowError(f"a request to {name} failed: {record.error}")
        assert isinstance(request.prompt, Sequence)
        asked, done = (
            (len(request.prompt), request.output_tokens),
            (record.prompt_tokens, record.output_tokens),
        )
        if asked != done:
            raise RowError(f"{name} counted {done} prompt and output tokens, not {asked}")
        if record.cached_tokens and not cached:
            raise RowError(f"{name} took {record.cached_tokens} tokens of a prompt from its cache")
