"""Checks the API keys, the tools' secrets and the MCP commands' paths before a local pool starts."""

import ipaddress
from collections.abc import Mapping, Sequence
from pathlib import Path

from tercet.common.arguments import UsageError
from tercet.local.processes import ApiOptions, cold_dir, commands_dir
from tercet_core.engines.group import worker_groups
from tercet_core.errors import ManifestError, TercetError
from tercet_core.resources.pool import InferencePool
from tercet_core.roles import secret_variables
from tercet_core.runtime.loopback import is_loopback
from tercet_gateway.tenants.keys import read_keys


def require_keys(api: ApiOptions) -> None:
    if not is_loopback(api.host):
        try:
            ipaddress.ip_address(api.host)
        except ValueError:
            raise UsageError(f"--host {api.host!r} is not an IP address; write it like 0.0.0.0") from None
        if api.keys is None:
            raise UsageError(
                f"others can reach {api.host}, so it needs API keys; name a file of them with --keys"
            )
    if api.keys and not read_keys(api.keys).digests:
        raise UsageError(f"{api.keys} has no API keys; write one a line")


def require_secrets(pool: InferencePool, environment: Mapping[str, str]) -> None:
    """One machine has no Secrets, so the user must set the variables that a tool worker's pod would get."""
    variables = secret_variables(pool.spec.tools) if pool.spec.tools else {}
    lines = [
        f"spec.tools needs the entry {entry.key} of the Secret {entry.name}; "
        f"on one machine, put its value in the variable {name}"
        for entry, name in variables.items()
        if not environment.get(name)
    ]
    if lines:
        raise TercetError("\n".join(lines))


def protected_paths(pool: InferencePool, api: ApiOptions, state_dir: Path) -> list[Path]:
    """What no MCP command may reach: the API keys, the hub's tokens and the tenants' data."""
    # Imported late: the hub reads the environment at import, and the pool's variables must be set by then.
    from huggingface_hub.constants import HF_STORED_TOKENS_PATH, HF_TOKEN_PATH

    paths = [Path(HF_TOKEN_PATH), Path(HF_STORED_TOKENS_PATH), commands_dir(state_dir)]
    paths += [cold_dir(state_dir, group.name) for group in worker_groups(pool.spec)]
    if api.keys:
        paths += [api.keys, *(it for it in api.keys.glob("*") if it.is_symlink())]
    return [path.resolve() for path in paths]


def require_safe_grants(pool: InferencePool, protected: Sequence[Path]) -> None:
    """Refuses grants that overlap a protected path. A tool worker would report that only in its log."""
    for server in pool.spec.tools.mcp_servers if pool.spec.tools else ():
        for grant in server.paths or ():
            path = Path(grant.path).resolve()
            if exposed := [it for it in protected if it.is_relative_to(path) or path.is_relative_to(it)]:
                raise ManifestError(
                    f"the MCP server {server.name} cannot be granted {grant.path}: that would expose "
                    f"{exposed[0]}; grant a narrower path"
                )
