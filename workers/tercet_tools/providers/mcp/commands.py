"""Decides an MCP command's folder, environment variables and confinement."""

import os
import tempfile
from pathlib import Path

from mcp import StdioServerParameters
from mcp.client.stdio import get_default_environment

from tercet_core.errors import TercetError
from tercet_core.settings.process import McpServerSettings, McpValue, ToolSettings
from tercet_tools.providers.mcp.credentials import McpCredentials
from tercet_tools.sandbox.command.spec import ENV_PREFIX, CommandSpec

HOME_PLACEHOLDER = "$(HOME)"
"""In a command's arguments and variables, this stands for its folder."""
_POD_CREDENTIALS = ("/etc/tercet", "/var/run/secrets")


class CommandStarter:
    """Builds the parameters with which the MCP SDK starts a command's sandbox supervisor."""

    def __init__(self, settings: ToolSettings) -> None:
        temporary, trust = Path(tempfile.gettempdir()), settings.trust
        self._root = (settings.commands_dir or temporary / "tercet-mcp").absolute()
        self._scratch = settings.scratch_dir or temporary
        own = (self._root, trust.secrets_dir, trust.tls_dir)
        self._protected = [str(it) for it in (*own, *settings.protected_paths, *_POD_CREDENTIALS) if it]

    def folder(self, server: str, tenant_id: str | None) -> Path:
        return self._root / server / (tenant_id or "shared")

    def parameters(
        self, server: McpServerSettings, tenant_id: str | None, credentials: McpCredentials
    ) -> StdioServerParameters:
        """Makes the folder. Raises OSError or TercetError."""
        self._root.mkdir(0o700, parents=True, exist_ok=True)
        # Root owns a volume that is mounted there. Anyone could have made it in a shared /tmp.
        if self._root.lstat().st_uid not in (0, os.geteuid()):
            raise TercetError(f"{self._root} belongs to another user")
        home = self.folder(server.name, tenant_id)
        for each in (home.parent, home):
            each.mkdir(0o700, exist_ok=True)
        folder = str(home)
        env = get_default_environment() | {"HOME": folder, "TMPDIR": f"{folder}/.tmp"}
        env |= credentials.resolve({name: _expand_home(it, folder) for name, it in server.env.items()})
        program, *arguments = CommandSpec(
            arguments=[it.replace(HOME_PLACEHOLDER, folder) for it in server.command],
            folder=folder,
            grants=server.paths,
            protected=self._protected,
            scratch=str(self._scratch),
            confinement=server.confinement,
            worker_pid=os.getpid(),
        ).supervisor_command()
        prefixed = {ENV_PREFIX + name: value for name, value in env.items()}
        return StdioServerParameters(command=program, args=arguments, env=prefixed)


def _expand_home(value: McpValue, folder: str) -> McpValue:
    return McpValue(text=value.text.replace(HOME_PLACEHOLDER, folder), variable=value.variable)
