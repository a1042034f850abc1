"""Real vLLM servers, started with the command line that pods get, and a relay that puts faults before one."""

import asyncio
import json
import os
import signal
import subprocess
from contextlib import asynccontextmanager, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import aiohttp
import httpx
import psutil
from aiohttp import web
from prometheus_client.parser import text_string_to_metric_families

from gateway.harness import http
from support.processes import SMOL, free_port, wait_until
from tercet_core.engines.driver import ModelFacts, WorkerPlacement, read_size
from tercet_core.engines.plugins import copy_plugins
from tercet_core.engines.registry import drivers_for
from tercet_core.engines.vllm.environment import loopback_environment
from tercet_core.manifest import parse_pool
from tercet_core.models.files import fetch_model
from tercet_core.resources.accelerator import builtin_accelerators
from tercet_core.settings.process import ModelSettings
from tercet_core.settings.proxy import KEY_VARIABLE

MINILM = ModelSettings(name="minilm", source="sentence-transformers/all-MiniLM-L6-v2")
CONTEXT = 1024
BATCH = 2
KEY = "the-secret-that-vllm-started-with"
WORKER = {"threads": 1, "kvCache": {"hot": {"size": "128Mi"}}}
WARM_WORKER = {"threads": 1, "kvCache": {"hot": {"size": "32Mi"}, "warm": {"size": "128Mi"}}}
"""Its hot tier holds 1,408 tokens. Tercet refuses it on a CPU, where only `plugins/` makes it run."""
_HOST_COPIES = '"spec_name":"HostCopies","spec_module_path":"host_copies",'
POOL = {
    "apiVersion": "tercet.dev/v1alpha1",
    "kind": "InferencePool",
    "metadata": {"name": "test"},
    "spec": {
        "engine": "vllm",
        "models": [{"name": SMOL.name, "source": SMOL.source, "maxContext": CONTEXT, "weights": "bf16"}],
        "vllm": {"args": ["--enforce-eager", f"--max-num-seqs={BATCH}"]},
        "prefill": WORKER,
        "decode": WORKER,
    },
}


class Vllm:
    def __init__(self, address, popen=None):
        self.address, self.popen = address, popen

    def is_ready(self):
        assert self.popen is None or self.popen.poll() is None, "vLLM exited; its log is in pytest's folder"
        with suppress(httpx.TransportError):
            return http.get(f"http://{self.address}/health").status_code == 200

    def signal(self, number):
        """To all of its processes, as when a node fails."""
        with suppress(ProcessLookupError):
            os.killpg(self.popen.pid, number)

    def engine_processes(self):
        """All but the one that serves HTTP."""
        return psutil.Process(self.popen.pid).children(recursive=True)

    def metric(self, *names, **labels):
        """The sum of the samples with those names and labels."""
        page = http.get(f"http://{self.address}/metrics").text.splitlines()
        lines = [line for line in page if line.partition("{")[0].removeprefix("vllm:") in names]
        found = [s for family in text_string_to_metric_families("\n".join(lines)) for s in family.samples]
        assert len({s.name for s in found}) == len(names), names
        return sum(s.value for s in found if labels.items() <= s.labels.items())

    def is_idle(self):
        return not self.metric("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc")

    def complete(self, prompt, **fields):
        body = {"model": SMOL.name, "prompt": prompt, **fields}
        url, headers = f"http://{self.address}/v1/completions", {"Authorization": f"Bearer {KEY}"}
        return http.post(url, json=body, headers=headers).raise_for_status().json()


@contextmanager
def started(program, role, logs, *, warm=False, **fields):
    """`fields` replace those of the pool's spec."""
    spec = POOL["spec"] | ({role: WARM_WORKER} if warm else {}) | fields
    pool = parse_pool(POOL | {"spec": spec})
    port, folder = free_port(), fetch_model(pool.spec.models[0].to_settings(), weights=True)
    sizes = [read_size(folder)]
    plugins = TemporaryDirectory()  # pytest's folders are too long for a socket.
    copy_plugins("tercet_vllm", Path(plugins.name))
    placement = WorkerPlacement(
        "127.0.0.1",
        port,
        extra_port=free_port(),
        model_facts=ModelFacts.read([folder]),
        plugin_dir=Path(plugins.name),
        runtime_prefix=f"{plugins.name}/",
    )
    driver = next(it for it in drivers_for(pool, builtin_accelerators()) if it.group.role == role)
    command = driver.command(placement, sizes)
    args = [arg.replace('"cpu_bytes_to_use"', _HOST_COPIES + '"cpu_bytes_to_use"') for arg in command.args]
    env = os.environ | dict(command.env) | loopback_environment() | {KEY_VARIABLE: KEY}
    env["TORCH_COMPILE_DISABLE"] = "1"  # Even when eager, the sampler would stall a request to compile C++.
    env["PYTHONPATH"] = f"{Path(__file__).with_name('plugins')}{os.pathsep}{plugins.name}"
    with (logs / f"{role}.log").open("w") as log:
        popen = subprocess.Popen([program, *args], env=env, stdout=log, stderr=log, start_new_session=True)
    server = Vllm(f"127.0.0.1:{port}", popen)
    try:
        yield server
    finally:
        server.signal(signal.SIGKILL)
        popen.wait()
        plugins.cleanup()


@contextmanager
def started_pair(program, logs, **fields):
    """A prefill and a decode server, once both are ready."""
    with (
        started(program, "prefill", logs, **fields) as prefill,
        started(program, "decode", logs, **fields) as decode,
    ):
        yield wait_ready(prefill, decode)


def wait_ready(*servers):
    wait_until(lambda: all(server.is_ready() for server in servers), "vLLM to start", 800)
    return servers


class Relay:
    """Passes everything on to a server, and records its completions. Tests replace the hooks."""

    def __init__(self, server, client):
        self.address = f"127.0.0.1:{free_port()}"
        self.bodies = []
        self.on_request = lambda body: body
        self.on_reply = lambda path, reply: reply
        self.cut_after = None
        """The next stream breaks after this many lines."""
        self.open = asyncio.Event()
        """While it is clear, completions wait here."""
        self.open.set()
        self._url, self._client = f"http://{server.address}", client

    async def handle(self, request):
        body = None
        if request.method == "POST":
            self.bodies.append(body := await request.json())
            await self.open.wait()
            body = self.on_request(body)
        url, headers = self._url + request.path, {"Authorization": request.headers.get("Authorization", "")}
        async with self._client.request(request.method, url, json=body, headers=headers) as reply:
            if reply.content_type == "application/json":
                text = json.dumps(self.on_reply(request.path, await reply.json()))
                return web.json_response(text=text, status=reply.status)
            if reply.content_type != "text/event-stream":
                return web.Response(body=await reply.read(), status=reply.status)
            return await self._stream(request, reply)

    async def _stream(self, request, reply):
        lines = None
        if request.method == "POST":  # The other stream has the cache reports.
            lines, self.cut_after = self.cut_after, None
        response = web.StreamResponse()
        await response.prepare(request)
        async for line in reply.content:
            await response.write(line)
            if lines and not (lines := lines - 1):
                request.transport.close()
                break
        return response


@asynccontextmanager
async def relayed(server):
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(force_close=True)) as client:
        relay = Relay(server, client)
        runner = web.ServerRunner(web.Server(relay.handle, handler_cancellation=True), shutdown_timeout=0.1)
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", int(relay.address.rpartition(":")[2])).start()
        try:
            yield relay
        finally:
            await runner.cleanup()
