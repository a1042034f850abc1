"""A pool's tools as an MCP client sees them, and a server for the pool to use."""

import asyncio
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path

import httpx2
from mcp import Client
from mcp.client.streamable_http import streamable_http_client

from harness.kubectl import core


def mcp_url(client):
    """`client` is the pool's OpenAI client."""
    return str(client.base_url.join("/mcp"))


@asynccontextmanager
async def _connected(client):
    headers = {"Authorization": f"Bearer {client.api_key}"}
    async with (
        httpx2.AsyncClient(headers=headers, timeout=120, trust_env=False) as http,
        Client(streamable_http_client(mcp_url(client), http_client=http)) as session,
    ):
        yield session


def list_tools(client):
    async def names():
        async with _connected(client) as session:
            return {tool.name for tool in (await session.list_tools()).tools}

    return asyncio.run(names())


def call_tools(client, *calls):
    """Each call is a name and arguments. All go at once, and each gives whether it failed and its text."""

    async def results():
        async with _connected(client) as session:
            return await asyncio.gather(*(session.call_tool(*call) for call in calls))

    return [(result.is_error, result.content[0].text) for result in asyncio.run(results())]


@contextmanager
def mcp_server(kubectl, image, token):
    """The Service `wiki` leads to it, and the Service `gone` to no pod."""
    container = {
        "name": "wiki",
        "image": image,
        "command": ["python", "-c", Path(__file__).with_name("mcp_server.py").read_text()],
        "env": [{"name": "TOKEN", "value": token}],
        "readinessProbe": {"tcpSocket": {"port": 8080}, "periodSeconds": 1},
        "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
    }
    spec = {
        "containers": [container],
        "securityContext": {"runAsNonRoot": True, "seccompProfile": {"type": "RuntimeDefault"}},
        "terminationGracePeriodSeconds": 1,
    }
    pod = core("Pod", "wiki", spec=spec)
    pod["metadata"]["labels"] = {"app": "wiki"}
    ports = [{"port": 80, "targetPort": 8080}]
    kubectl.apply(
        pod, *(core("Service", it, spec={"selector": {"app": it}, "ports": ports}) for it in ("wiki", "gone"))
    )
    try:
        yield
    finally:
        kubectl("delete", "pod/wiki", "service/wiki", "service/gone")
