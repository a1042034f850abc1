"""`spec.tools`: the workers that run the model's tool calls, in a sandbox or on MCP servers."""

import re
from typing import Annotated, ClassVar, Final

from pydantic import Field

from tercet_core.resources.base import UNIQUE_NAMES, Image, ObjectName, Section, StringFormat, ValidationRule
from tercet_core.resources.pod import EntryName, ResourceRequirements, VariableName
from tercet_core.resources.quantity import Duration, Size, to_bytes
from tercet_core.resources.role import REPLICAS_OR_AUTOSCALE, RoleSpec
from tercet_core.resources.scaling import AutoscaleSpec
from tercet_core.settings.process import BuiltInTool, ConfinementMode

PYTHON: Final = "python"

_Argument = Annotated[str, StringFormat(r"[^\x00]*", 32_768, "remove the NUL character")]
_HeaderText = Annotated[str, StringFormat("[ -~]*", 8192, "use printable ASCII, on one line")]
_HOST = r"([A-Za-z0-9_][-A-Za-z0-9_.]*|\[[0-9A-Fa-f:.]+\])"
_URL = StringFormat(
    f"https?://{_HOST}(:[0-9]{{1,5}})?([/?][!-~]*)?",
    2048,
    "write it like http://wiki.docs.svc/mcp, and give credentials in headers",
)

_PATH = StringFormat(r"/([^/\x00]+(/[^/\x00]+)*/?)?", 1024, "write an absolute path, like /data")
_HOLDS_CREDENTIALS = "^(|/etc|/var|(/var)?/run|(/proc|/etc/tercet|(/var)?/run/(secrets|tercet))(/.*)?)/?$"
"""A pod's folders with credentials, and their parents. A worker checks again, following links."""


class SecretEntry(Section):
    """Selects an entry of a Secret."""

    name: ObjectName
    """The Secret's name, in the pool's namespace."""
    key: EntryName
    """The entry to read."""


class SecretSource(Section):
    """A value that comes from a Secret."""

    secret_key_ref: SecretEntry
    """An entry of a Secret."""


class McpVariable(Section):
    """An environment variable of an MCP command."""

    name: VariableName
    """The variable's name."""
    value: _Argument | None = None
    """Its literal value."""
    value_from: SecretSource | None = None
    """`secretKeyRef`, with a `name` and a `key`. `tercet up` reads `TERCET_SECRET_<NAME>_<KEY>` instead."""

    rules: ClassVar[tuple[ValidationRule, ...]] = (
        ValidationRule(
            "set exactly one of value and valueFrom",
            "has(self.value) != has(self.valueFrom)",
            lambda it: (it.value is None) != (it.value_from is None),
        ),
    )


class McpHeader(McpVariable):
    """An HTTP header for an MCP server."""

    name: Annotated[str, StringFormat("[-A-Za-z0-9_]+", 128, "write it like Authorization")]
    """The header's name."""
    value: _HeaderText | None = None
    """Its literal value."""
    prefix: _HeaderText | None = None
    """Text to put before the value from a Secret, such as `Bearer` and a space."""

    rules = (
        *McpVariable.rules,
        ValidationRule(
            "prefix goes with valueFrom; write it into value",
            "!has(self.prefix) || has(self.valueFrom)",
            lambda it: it.prefix is None or it.value_from is not None,
        ),
    )


class PathGrant(Section):
    """A file or folder that an MCP command may reach."""

    path: Annotated[str, _PATH]
    """An absolute path in the worker's container. It must exist."""
    writable: bool = False
    """Whether the command may change it too. All tenants then see the changes."""

    rules = (
        ValidationRule(
            "this path would expose the pool's credentials; grant a narrower one",
            f"!self.path.matches('{_HOLDS_CREDENTIALS}')",
            lambda it: not re.match(_HOLDS_CREDENTIALS, it.path),
        ),
    )


class McpServerSpec(Section):
    """An MCP server: a URL, or a command."""

    name: Annotated[str, StringFormat("[A-Za-z0-9][-A-Za-z0-9_]*", 32, "use letters, digits, '-' and '_'")]
    """What clients send as `server_label`."""
    url: Annotated[str, _URL] | None = None
    """Where it serves Streamable HTTP."""
    headers: Annotated[list[McpHeader], Field(max_length=32), *UNIQUE_NAMES] | None = None
    """Headers for each request to `url`."""
    command: Annotated[list[_Argument], Field(min_length=1, max_length=256)] | None = None
    """A program in the image and its arguments. It runs confined, with no shell. `$(HOME)` is its folder."""
    env: Annotated[list[McpVariable], Field(max_length=64), *UNIQUE_NAMES] | None = None
    """Environment variables for `command`."""
    timeout: Duration = "1m"
    """How long one call may take."""
    shared: bool = False
    """Whether all tenants use one process or session, and so see each other's state."""
    max_tenants: Annotated[int, Field(ge=1, le=4096)] | None = None
    """How many tenants get a process or session on one worker. Unset: 16 for a command, 256 for a url."""
    paths: Annotated[list[PathGrant], Field(max_length=16)] | None = None
    """Paths that `command` may use besides its program and its own folder."""
    confinement: ConfinementMode | None = None
    """Whether `command` is confined. `preferred`: only where that is possible. Unset: `required`."""

    rules = (
        ValidationRule(
            "set exactly one of url and command",
            "has(self.url) != has(self.command)",
            lambda it: (it.url is None) != (it.command is None),
        ),
        ValidationRule(
            "headers go with url; a command takes env",
            "!has(self.headers) || has(self.url)",
            lambda it: it.headers is None or it.url is not None,
        ),
        ValidationRule(
            "env goes with command; a url takes headers",
            "!has(self.env) || has(self.command)",
            lambda it: it.env is None or it.command is not None,
        ),
        ValidationRule(
            "paths and confinement go with command; remove them",
            "has(self.command) || !(has(self.paths) || has(self.confinement))",
            lambda it: it.command is not None or (it.paths is None and it.confinement is None),
        ),
        ValidationRule(
            "maxTenants has no use with shared: true; remove one of them",
            "!has(self.maxTenants) || !self.shared",
            lambda it: it.max_tenants is None or not it.shared,
        ),
        ValidationRule(
            "the first item of command must name a program",
            "!has(self.command) || size(self.command) == 0 || self.command[0] != ''",
            lambda it: not it.command or it.command[0] != "",
        ),
        ValidationRule(
            f"{PYTHON} is the name of the built-in tool; rename this server",
            f"self.name != '{PYTHON}'",
            lambda it: it.name != PYTHON,
        ),
    )


def _between(field: str, least: str, most: str) -> ValidationRule:
    amount = f"quantity(string(self.{field}))"
    return ValidationRule(
        f"{field} must be from {least} to {most}",
        f"!{amount}.isLessThan(quantity('{least}')) && !{amount}.isGreaterThan(quantity('{most}'))",
        lambda it: to_bytes(least) <= to_bytes(getattr(it, field)) <= to_bytes(most),
    )


class SandboxSpec(Section):
    """The limits of one `python` call."""

    timeout: Duration = "30s"
    """How long a call may run."""
    memory: Size = "1Gi"
    """Memory for all a call's processes, from 32Mi to 1Ti."""
    output: Size = "64Ki"
    """Standard output and standard error together, from 1Ki to 1Mi."""
    processes: int = Field(64, ge=1, le=4096)
    """Processes and threads at one time."""
    disk: Size = "256Mi"
    """The size of its scratch folder, from 1Mi to 1Ti."""

    rules = (
        _between("memory", "32Mi", "1Ti"),
        _between("output", "1Ki", "1Mi"),
        _between("disk", "1Mi", "1Ti"),
    )


class ToolsSpec(RoleSpec):
    """A pool's tool workers, and the tools that they offer."""

    image: Image | None = None
    """The container image: Tercet's, with any packages and MCP commands added. Unset: the pool's."""
    resources: ResourceRequirements | None = None
    """The container's requests and limits. Without memory, the request depends on the tools."""
    builtin: Annotated[list[BuiltInTool], Field(max_length=1)] = Field(default_factory=list)
    """Built-in tools to offer. The only one is `python`."""
    mcp_servers: Annotated[list[McpServerSpec], Field(max_length=32), *UNIQUE_NAMES] = Field(
        default_factory=list
    )
    """The MCP servers whose tools to offer."""
    sandbox: SandboxSpec | None = None
    """The limits of one `python` call."""
    concurrency: int = Field(4, ge=1, le=1024)
    """How many calls a worker runs at once in its sandbox, and on each server. Others queue."""
    max_calls: int = Field(64, ge=1, le=10_000)
    """The most calls that the pool runs for one response."""
    loop_timeout: Duration = "9m"
    """How long a response that uses the pool's tools may take. OpenAI's clients retry after 10m."""
    accelerator: ObjectName = "cpu"
    """The AcceleratorClass to run on. It must be a class of CPUs."""
    autoscale: AutoscaleSpec | None = None
    """Let the operator choose the number of pods, from running and queued calls."""
    runtime_class_name: ObjectName | None = None
    """A RuntimeClass for the pods, such as Kata's. gVisor cannot confine tools. `tercet up` ignores it."""

    rules = (
        ValidationRule(
            "offers no tool; add builtin: [python] or mcpServers, or remove the section",
            "(has(self.builtin) && size(self.builtin) > 0) || "
            "(has(self.mcpServers) && size(self.mcpServers) > 0)",
            lambda it: bool(it.builtin or it.mcp_servers),
        ),
        ValidationRule(
            "sandbox has no use without builtin: [python]; add that, or remove it",
            "!has(self.sandbox) || (has(self.builtin) && size(self.builtin) > 0)",
            lambda it: it.sandbox is None or bool(it.builtin),
        ),
        REPLICAS_OR_AUTOSCALE,
        ValidationRule(
            "calls queue in the workers, so one must run; set autoscale.min to 1 or more",
            "!has(self.autoscale) || self.autoscale.min > 0",
            lambda it: it.autoscale is None or it.autoscale.min > 0,
        ),
    )
