"""Real tool workers and MCP servers on loopback. `mcp_server.py` lists the servers' tools.

    with McpServer("wiki") as wiki, running_tools(wiki) as tools:
        with running(front := gateway([], [decode], tool_workers=[tools])):
            ...
            assert wiki.calls("echo") == [{"text": "hello"}]

For a gateway in the test's process, give `StaticWorkers(tools=[tools.address])` and `tools=offered([tools])`.
"""

import json
import os
import socket
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import httpx

from support.processes import Process, free_port, running, wait_until
from tercet_core.settings.process import McpServerSettings, ToolSettings
from tercet_core.settings.reports import TOOLS_PATH, ToolReport

SERVER_TOOLS = ["echo", "fail", "sleep", "long", "picture", "environment", "crash"]


class McpServer:
    """Over HTTP, a context manager that runs it. With `stdio`, each tool worker runs its own."""

    def __init__(self, name, *, stdio=False, variables=None, **settings):
        """`variables` are for the process that serves HTTP, and `settings` for its McpServerSettings."""
        self.name = name
        self.popen = None
        self._record = tempfile.NamedTemporaryFile("r")  # noqa: SIM115
        self._variables = variables or {}
        self._command = (
            sys.executable,
            "-P",
            str(Path(__file__).with_name("mcp_server.py")),
            self._record.name,
        )
        self._port = None if stdio else free_port()
        scheme = "https" if "CERTIFICATE" in self._variables else "http"
        self.url = None if stdio else f"{scheme}://127.0.0.1:{self._port}/mcp"
        if stdio:
            settings["paths"] = {self._record.name: True, **settings.get("paths", {})}
        self.settings = McpServerSettings(
            name=name, url=self.url, command=self._command if stdio else (), **settings
        )

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.kill()
        self._record.close()

    def start(self):
        """Also starts it again, behind the same URL. It does not wait."""
        if self._port:
            self.popen = subprocess.Popen([*self._command, str(self._port)], env=os.environ | self._variables)
        return self

    def wait_ready(self):
        def listens():
            assert self.popen.poll() is None, "the MCP server exited"
            with socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", self._port)) == 0

        if self.popen:
            wait_until(listens, "the MCP server to listen", 120)
        return self

    def kill(self):
        if self.popen:
            self.popen.kill()
            self.popen.wait()

    def calls(self, tool=None, event="started"):
        """The arguments of the calls that have `started`, `finished` or been `cancelled`."""
        entries = map(json.loads, Path(self._record.name).read_text().splitlines())
        return [it["arguments"] for it in entries if it["event"] == event and tool in (None, it["tool"])]


def tool_worker(*servers, builtin=("python",), env=None, **settings):
    """A Process. Each server is an McpServer or its settings."""
    ports = {"port": free_port(), "mcp_port": free_port(), "metrics_port": free_port()}
    servers = [getattr(server, "settings", server) for server in servers]
    folder = tempfile.TemporaryDirectory()
    settings = ports | {"commands_dir": folder.name} | settings
    worker = Process(ToolSettings(pool="test", builtin=builtin, servers=servers, **settings), env=env)
    worker.commands_dir = folder  # It is removed with the worker.
    return worker


def report_of(worker):
    url = f"http://127.0.0.1:{worker.settings.metrics_port}{TOOLS_PATH}"
    reply = httpx.get(url, trust_env=False, verify=False, timeout=30)
    return ToolReport.model_validate_json(reply.content) if reply.is_success else None


def wait_for_servers(worker, names, state="up"):
    def reached():
        report = report_of(worker)
        return report if report and all(report.servers[name].state == state for name in names) else None

    return wait_until(reached, f"{names} to be {state}", 120)


@contextmanager
def running_tools(*servers, **settings):
    """A tool worker that is ready, with each McpServer up. Those over HTTP must have been started."""
    with running(tool_worker(*servers, **settings)) as (worker,):
        wait_for_servers(worker, [server.name for server in servers if isinstance(server, McpServer)])
        yield worker
