from contextlib import AsyncExitStack
from types import SimpleNamespace

import pytest

from support.processes import offered
from support.tools import McpServer, running_tools
from tercet_core.runtime.credentials import PoolCredentials
from tercet_core.runtime.metrics.gateway import GatewayMetrics
from tercet_core.settings.process import McpValue, SandboxSettings
from tercet_gateway.clients.tools.pool import ToolPoolClient
from tercet_gateway.clients.transports import WorkerTransports

TOKEN = "token-of-the-web-server"
PASSWORD = 'password "of" the\ncommand-server'


@pytest.fixture(scope="module")
def pool():
    """One worker, with python and a server of each kind. Tests leave it as they found it."""
    authorization = {"Authorization": McpValue(text="Bearer ", variable="SECRET_0")}
    env = {"PASSWORD": McpValue(variable="SECRET_1"), "PAGE": McpValue(text="2")}
    with (
        McpServer("web", variables={"TOKEN": TOKEN}, headers=authorization) as web,
        McpServer("old", variables={"LEGACY": "1"}) as old,
        McpServer("command", stdio=True, env=env) as command,
        running_tools(
            *(web, old, command),
            web.settings.model_copy(update={"name": "hasty", "timeout_seconds": 0.2}),
            web.settings.model_copy(update={"name": "locked", "headers": {"Authorization": env["PAGE"]}}),
            env={"SECRET_0": TOKEN + "\n", "SECRET_1": PASSWORD, "TERCET_LOG_LEVEL": "debug"},
            sandbox=SandboxSettings(output_bytes=4096),
            concurrency=2,
        ) as worker,
    ):
        servers = {"web": web, "old": old, "command": command}
        yield SimpleNamespace(worker=worker, servers=servers, secrets=[TOKEN, "command-server"])


@pytest.fixture
async def connect():
    """Makes a gateway's client of those tool workers."""
    async with AsyncExitStack() as stack:

        def make(*workers):
            client = ToolPoolClient(GatewayMetrics(), WorkerTransports(PoolCredentials()))
            stack.push_async_callback(client.close)
            client.settings = offered(workers)
            client.update({worker.address for worker in workers})
            return client

        yield make


@pytest.fixture
async def tools(pool, connect):
    return connect(pool.worker)
