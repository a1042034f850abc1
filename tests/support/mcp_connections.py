"""A worker's connection to one MCP server, in the test's own process."""

import asyncio
import sys
import tempfile
from contextlib import asynccontextmanager
from pathlib import Path

from gateway.harness import eventually
from tercet_core.settings.process import McpServerSettings, ToolSettings
from tercet_tools.providers.mcp import connection
from tercet_tools.providers.mcp.commands import CommandStarter
from tercet_tools.providers.mcp.credentials import McpCredentials
from tercet_tools.providers.results import text_of

EVAL_SERVER = Path(__file__).with_name("eval_server.py")


def eval_server(name="it", **settings):
    """The settings of a command whose tool `run` evaluates `code`."""
    return McpServerSettings(name=name, command=(sys.executable, "-c", EVAL_SERVER.read_text()), **settings)


@asynccontextmanager
async def connected(settings, state="up", worker=None, **environment):
    """`worker` has further fields of the ToolSettings."""
    folder = tempfile.TemporaryDirectory()
    starter = CommandStarter(ToolSettings(pool="test", commands_dir=folder.name, **worker or {}))
    source = connection.McpConnection(settings, McpCredentials([settings], environment), starter)
    task = asyncio.create_task(source.keep_connected())
    try:
        await reaches(source, state)
        yield source
    finally:
        task.cancel()
        await asyncio.wait([task], timeout=30)
        folder.cleanup()
    assert task.cancelled()


async def reaches(source, state):
    await eventually(lambda: source.listing.state == state, f"it to be {state}", 120)


async def ask(source, tool="echo", **arguments):
    return text_of(await source.call(tool, arguments, "a"))
