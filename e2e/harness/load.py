"""Clients that run in a pod. A port-forward is tied to one gateway, and would end with it."""

import json
import secrets
from contextlib import contextmanager
from dataclasses import dataclass

from harness.kubectl import Kubectl, core
from harness.story import eventually

# Each client keeps its connection open and never retries. Two of the three stream.
# They run in the image, which has httpx2 and not httpx.
_CLIENTS = """
import hashlib, json, os, sys, threading, time, httpx2
url, body = sys.argv[1], json.loads(sys.argv[2])
headers = {"Authorization": "Bearer " + os.environ["KEY"]}

def ask(http, stream):
    reply = http.post(url, json=body | {"stream": stream})
    if reply.status_code != 200 or (stream and not reply.text.endswith("data: [DONE]\\n\\n")):
        raise ValueError(reply.status_code, reply.text[-300:])
    events = [it.removeprefix("data: ") for it in reply.text.split("\\n\\n") if "{" in it]
    return "".join(choice["text"] for it in events for choice in json.loads(it)["choices"])

def call_tool(http, _):
    call = {"name": "python", "arguments": {"code": "print(6 * 7)"}}
    message = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": call}
    accept = {"Accept": "application/json, text/event-stream"}
    reply = http.post(url.replace("/v1/completions", "/mcp"), json=message, headers=accept)
    if '"42' not in reply.text:
        raise ValueError(reply.status_code, reply.text[-300:])
    time.sleep(0.5)
    return "42"

def client(ask, stream):
    with httpx2.Client(headers=headers, timeout=httpx2.Timeout(120, connect=10), verify=False) as http:
        while not os.path.exists("/tmp/stop"):
            try:
                line = "answer " + hashlib.sha256(ask(http, stream).encode()).hexdigest()[:12]
            except Exception as error:
                line = repr(error)
            os.write(1, line.encode() + b"\\n")
            time.sleep(0.1)

for stream in (True, True, False):
    threading.Thread(target=client, args=[ask, stream]).start()
if os.environ["TOOLS"]:
    threading.Thread(target=client, args=[call_tool, False]).start()
"""


@dataclass(frozen=True)
class Load:
    kubectl: Kubectl
    pod: str

    def lines(self):
        return self.kubectl("logs", self.pod).splitlines()

    def answers(self):
        """A digest of each answer's text so far. It fails if any request has."""
        lines = self.lines()
        assert [line for line in lines if not line.startswith("answer ")] == []
        return lines

    def goes_on(self, requests=9):
        count = len(self.lines())
        eventually(lambda: len(self.lines()) >= count + requests)

    def phase(self):
        return self.kubectl.get(f"pod/{self.pod}")["status"]["phase"]


@contextmanager
def under_load(pool, image, request, *, host=None, may_fail=False, tools=False):
    """Sends one completion request over and over, and with `tools` a `python` call too.

    Leaving the block checks that none failed.
    """
    url = f"http://{host or pool.name}:8000/v1/completions"
    load = Load(pool.kubectl, f"clients-{secrets.token_hex(2)}")
    key = {"secretKeyRef": {"name": f"{pool.name}-api-keys", "key": "default"}}
    container = {
        "name": "clients",
        "image": image,
        "imagePullPolicy": "IfNotPresent",
        "command": ["python", "-c", _CLIENTS, url, json.dumps(request)],
        "env": [{"name": "KEY", "valueFrom": key}, {"name": "TOOLS", "value": "1" if tools else ""}],
        "securityContext": {
            "allowPrivilegeEscalation": False,
            "capabilities": {"drop": ["ALL"]},
            "runAsNonRoot": True,
            "seccompProfile": {"type": "RuntimeDefault"},
        },
    }
    life = {"restartPolicy": "Never", "activeDeadlineSeconds": 600, "terminationGracePeriodSeconds": 1}
    pool.kubectl.apply(core("Pod", load.pod, spec=life | {"containers": [container]}))
    try:
        eventually(lambda: load.phase() == "Running" and load.answers())
        yield load
        if may_fail:
            return
        # In the background, or the pod could end before the command has.
        pool.kubectl("exec", load.pod, "--", "sh", "-c", "(sleep 1; touch /tmp/stop) >/dev/null 2>&1 &")
        eventually(lambda: load.phase() == "Succeeded", 150)
        print(f"{len(load.answers())} answers, and no failure")
    finally:
        if load.phase() != "Succeeded":
            pool.kubectl("delete", "pod", load.pod, "--wait=false")
