"""What `tercet up` prints once the pool can serve: its processes, its models, and a request to paste."""

import json
import shlex
import shutil
import sysconfig
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, suppress
from http.client import HTTPConnection, HTTPException

from tercet.common.findings import summary
from tercet.local.child import ChildProcess
from tercet.local.processes import LOOPBACK, connect_address
from tercet_core.settings.process import GatewaySettings, ToolSettings, WorkerSettings
from tercet_core.settings.reports import NO_CHAT, STATUS_PATH, GatewayReport, ModelFindings

_REPORT_SECONDS = 5

# Decode reads a prompt of one page or less itself, and the reply would show no handoff.
PROMPT = (
    "A lighthouse keeper lives alone on a small rocky island, far from the nearest town. Every evening she "
    "climbs two hundred steps to light the lamp, and every morning she writes down the ships that passed in "
    "the night. One day, after a great storm, she finds a wooden box on the beach with her own name painted "
    "on the lid. Tell me what she finds inside."
)


def ready_banner(children: Sequence[ChildProcess], discovery_url: str) -> str:
    (gateway,) = (each.spec.settings for each in children if each.spec.role == "gateway")
    assert isinstance(gateway, GatewaySettings)
    host = f"[{host}]" if ":" in (host := connect_address(gateway.host)) else host
    url = f"http://{host}:{gateway.port}/v1"
    keys = f"a key from {gateway.keys_dir}" if gateway.keys_dir else "no API key"
    header = ' -H "Authorization: Bearer $KEY"' if gateway.keys_dir else ""
    found, first = _findings(gateway), gateway.models[0].name
    width = max(len(child.spec.name) for child in children)
    return "\n".join(
        [
            "",
            *(f"  {child.spec.name:{width}}  {_describe(child)}" for child in children),
            "",
            *(f"Model {name}: {summary(it)}." for name, it in found.items()),
            f"Prometheus can discover them at {discovery_url} (http_sd_configs).",
            *_path_advice(),
            f"Pool {gateway.pool} is ready at {url} and needs {keys}. Ctrl-C stops it. Try:",
            "",
            _request(url, first, found.get(first)) + header,
            "",
        ]
    )


def _path_advice() -> Iterator[str]:
    """`make up` installs the command into a folder that is not on the PATH."""
    folder = sysconfig.get_path("scripts")
    if not shutil.which("tercet") and shutil.which("tercet", path=folder):
        yield f'For `tercet bench` and the other commands: export PATH={shlex.quote(folder)}:"$PATH"'


def _describe(child: ChildProcess) -> str:
    settings = child.spec.settings
    text = f"pid {child.pid:<7}  metrics http://{LOOPBACK}:{settings.metrics_port}/metrics"
    if isinstance(settings, ToolSettings):
        return f"{text}  for {', '.join([*settings.builtin, *(it.name for it in settings.servers)])}"
    if not isinstance(settings, WorkerSettings):
        return text
    disk = {"cold KV": settings.cold_dir, "weights": settings.packed_dir}
    folders = "".join(f"  {what} in {folder}" for what, folder in disk.items() if folder)
    return f"{text}  threads {settings.threads}{folders}"


def _findings(gateway: GatewaySettings) -> Mapping[str, ModelFindings]:
    """Asks the gateway, which has read the models' files. This client ignores any proxy settings."""
    with (
        suppress(OSError, HTTPException, ValueError),
        closing(HTTPConnection(LOOPBACK, gateway.metrics_port, timeout=_REPORT_SECONDS)) as connection,
    ):
        connection.request("GET", STATUS_PATH)
        return GatewayReport.model_validate_json(connection.getresponse().read()).models
    return {}


def _request(url: str, model: str, found: ModelFindings | None) -> str:
    body: dict[str, object] = {"model": model, "max_tokens": 64}
    if found and found.task == "embed":
        path, body = "embeddings", {"model": model, "input": "A lighthouse keeper lives alone."}
    elif found and found.call_format != NO_CHAT:
        path, body["messages"] = "chat/completions", [{"role": "user", "content": PROMPT}]
    else:
        path, body["prompt"] = "completions", PROMPT
    target = shlex.quote(f"{url}/{path}")  # To a shell, an IPv6 address's brackets are a pattern.
    return f"curl {target} -H 'Content-Type: application/json' -d {shlex.quote(json.dumps(body))}"
