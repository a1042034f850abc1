"""An API server that fails on demand, with the operator running against it.

It only stores what it is sent. What depends on admission or field ownership is tested in e2e/.
"""

import asyncio
import itertools
import json
import os
import subprocess
import sys
from contextlib import asynccontextmanager, suppress

import aiohttp
from aiohttp import web

from support.processes import free_port
from tercet_operator.kube.kinds import WATCHED, Kind

TOKEN = "operator-token"
_SERVED = (*WATCHED, Kind("v1", "Namespace", "namespaces", namespaced=False))
_OPERATOR = """
import asyncio, json, sys
from tercet_operator.controller.config import OperatorConfig
from tercet_operator.kube.lease import LeaseConfig
from tercet_operator.server import serve
config = json.loads(sys.argv[1])
lease = config.pop("lease", None)
asyncio.run(serve(OperatorConfig(**config, lease=lease and LeaseConfig(**lease))))
"""


class FaultyApi:
    def __init__(self):
        self.port = free_port()
        self.objects = {}
        """By plural and name. There is one namespace."""
        self.requests = []
        self.down = False
        self.cut_off = set()
        """Requests for a Lease that have one of these tokens get no answer."""
        self.absent = set()
        """API groups that it does not serve."""
        self.hanging = set()
        """Requests for objects of these names get no answer until the name is taken out."""
        self.refusing = set()
        """Writes to objects of these names or plurals are refused, in other words each time."""
        self.throttled = {}
        """By name, how many more requests for that object get 429."""
        self._versions = itertools.count(2)
        self._history = []
        self._watches = {}

    def put(self, plural, obj):
        key = plural, obj["metadata"]["name"]
        old = self.objects.get(key, {"metadata": {"generation": 0}})
        version = next(self._versions)
        metadata = obj["metadata"] | {
            "uid": "-".join(key),
            "resourceVersion": str(version),
            "generation": old["metadata"]["generation"] + (obj != old and obj.get("spec") != old.get("spec")),
        }
        obj = self.objects[key] = old | obj | {"metadata": metadata}
        self._history.append((plural, version, obj))
        for events, watched in self._watches.items():
            if watched == plural:
                events.put_nowait(obj)
        return obj

    def history(self, plural, name):
        """Each version of an object."""
        return [obj for kind, _, obj in self._history if (kind, obj["metadata"]["name"]) == (plural, name)]

    def silence_watches(self):
        """As a proxy that has lost them would: they stay open, and carry nothing more."""
        self._watches.clear()

    def close_watches(self):
        for events in self._watches:
            events.put_nowait(None)

    def watched(self):
        return set(self._watches.values())

    async def handle(self, request):
        self.requests.append(request)
        parts = request.path.strip("/").split("/")
        if self.down or "metrics.k8s.io" in parts:  # An aggregated API that is down is common.
            return _failure(503)
        if self.absent.intersection(parts[1:2]):
            return _failure(404)
        root = 2 if parts[0] == "api" else 3
        if len(parts) <= root:
            return web.json_response(_discovery(parts, self.absent))
        plural, *rest = parts[root + 2 :] if parts[root] == "namespaces" else parts[root:]
        while (rest and rest[0] in self.hanging) or (  # noqa: ASYNC110
            plural == "leases" and token_of(request) in self.cut_off
        ):
            await asyncio.sleep(0.02)
        if rest and self.throttled.get(rest[0]):
            self.throttled[rest[0]] -= 1
            return web.Response(status=429, text="Too many requests", headers={"Retry-After": "0"})
        if request.method != "GET" and self.refusing.intersection([plural, *rest[:1]]):
            return _failure(422, f"refusal {len(self.requests)}")
        if request.method == "DELETE":
            return web.json_response({})  # The object stays, as one with a finalizer would.
        if request.method != "GET":
            return self._write(plural, rest, json.loads(await request.read()))
        if rest:
            found = self.objects.get((plural, rest[0]))
            return web.json_response(found) if found else _failure(404)
        return await self._watch(request, plural) if "watch" in request.query else self._list(plural)

    def _write(self, plural, rest, body):
        if plural == "events":
            return web.json_response(body)
        if body.get("metadata", {}).get("resourceVersion") == "1" and (plural, *rest) in self.objects:
            return _failure(409)
        lease = plural == "leases" and self.objects.get((plural, *rest))
        if lease and body["metadata"]["resourceVersion"] != lease["metadata"]["resourceVersion"]:
            return _failure(409)
        if rest[1:] == ["status"]:
            body = self.objects[plural, rest[0]] | {"status": body["status"]}
        if plural == "services" and (old := self.objects.get((plural, *rest))):  # Patches add annotations.
            annotations = old["metadata"].get("annotations", {}) | body["metadata"].get("annotations", {})
            body["metadata"] = old["metadata"] | body["metadata"] | {"annotations": annotations}
        if plural == "deployments":
            body["spec"].setdefault("replicas", 1)
        return web.json_response(self.put(plural, body))

    def _list(self, plural):
        items = [obj for key, obj in self.objects.items() if key[0] == plural]
        return web.json_response({"items": items, "metadata": {"resourceVersion": str(next(self._versions))}})

    async def _watch(self, request, plural):
        events = asyncio.Queue()
        for changed, version, obj in self._history:
            if changed == plural and version > int(request.query["resourceVersion"]):
                events.put_nowait(obj)
        self._watches[events] = plural
        response = web.StreamResponse()
        try:
            await response.prepare(request)
            while obj := await events.get():
                await response.write(json.dumps({"type": "MODIFIED", "object": obj}).encode() + b"\n")
        finally:
            self._watches.pop(events, None)
        return response


def token_of(request):
    return request.headers.get("Authorization", "").removeprefix("Bearer ")


def _failure(code, message="failed"):
    return web.json_response({"kind": "Status", "code": code, "message": message}, status=code)


def _discovery(parts, absent):
    if parts == ["api"]:
        return {"versions": ["v1"]}
    if parts == ["apis"]:
        names = {kind.api_version for kind in WATCHED} - {"v1"} | {"metrics.k8s.io/v1beta1"}
        return {
            "groups": [
                {"name": group, "versions": [{"version": version}], "preferredVersion": {"version": version}}
                for group, version in (name.split("/") for name in names)
                if group not in absent
            ]
        }
    shared = {"singularName": "", "verbs": ["list", "watch", "patch"]}
    kinds = [kind for kind in _SERVED if kind.api_version == "/".join(parts[1:])]
    return {
        "resources": [shared | {"name": k.plural, "kind": k.name, "namespaced": k.namespaced} for k in kinds]
    }


class Operator:
    def __init__(self, api, process, health_port, metrics_port):
        self.api = api
        self.process = process
        self.metrics_port = metrics_port
        self._health_port = health_port

    async def is_alive(self):
        url = f"http://127.0.0.1:{self._health_port}/healthz"
        with suppress(aiohttp.ClientConnectionError):
            async with aiohttp.request("GET", url) as response:
                return response.ok
        return False


@asynccontextmanager
async def running_api():
    api = FaultyApi()
    runner = web.ServerRunner(web.Server(api.handle, handler_cancellation=True), shutdown_timeout=0.1)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", api.port).start()
    try:
        yield api
    finally:
        await runner.cleanup()


@asynccontextmanager
async def running_operator(folder, **config):
    async with running_api() as api, operator_of(api, folder, **config) as operator:
        yield operator


@asynccontextmanager
async def operator_of(api, folder, token=TOKEN, **config):
    kubeconfig = {
        "current-context": "test",
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "clusters": [{"name": "test", "cluster": {"server": f"http://127.0.0.1:{api.port}"}}],
        "users": [{"name": "test", "user": {"token": token}}],
    }
    (file := folder / f"{token}.kubeconfig").write_text(json.dumps(kubeconfig))
    # In a pod, these variables would lead the operator to that pod's cluster.
    env = {name: value for name, value in os.environ.items() if not name.startswith("KUBERNETES_")}
    config |= {
        "image": "tercet:test",
        "host": "127.0.0.1",
        "health_port": free_port(),
        "metrics_port": free_port(),
    }
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-c", _OPERATOR, json.dumps(config)),
        env=env | {"KUBECONFIG": str(file)},
        stdin=subprocess.DEVNULL,
    )
    try:
        yield Operator(api, process, config["health_port"], config["metrics_port"])
    finally:
        with suppress(ProcessLookupError):
            process.kill()
        await process.wait()
