"""The `tercet` command's arguments and dispatch. Commands import what they need late, to start quickly."""

import sys
from pathlib import Path
from typing import Annotated, Literal

import typer
from typer import Argument, Option

from tercet.bench.command import bench
from tercet.plan.command import plan
from tercet_core.errors import TercetError

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


RoleName = Literal["gateway", "prefill", "decode", "tools", "operator", "vllm-proxy"]
ManifestFile = Annotated[Path, Argument(metavar="FILE", help="A manifest, or - for standard input.")]


def _version() -> str:
    from importlib.metadata import version

    return version("tercet")


def _print_version(asked: bool) -> None:
    if asked:
        print(f"tercet {_version()}")
        raise typer.Exit


@app.callback()
def tercet(
    version: Annotated[
        bool, Option("--version", callback=_print_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Serve language models from separate prefill, decode and tool workers."""


@app.command()
def up(
    file: Annotated[
        Path | None, Argument(metavar="FILE", help="A manifest. Default: a small demo pool.")
    ] = None,
    port: Annotated[
        int, Option("--port", metavar="PORT", min=0, max=65535, help="The API's port; 0 picks one.")
    ] = 8000,
    host: Annotated[
        str, Option(metavar="ADDRESS", help="The API's address. Beyond loopback, needs --keys.")
    ] = "127.0.0.1",
    keys: Annotated[
        Path | None,
        Option(metavar="PATH", help="A file with one API key per line, or a folder with a file per tenant."),
    ] = None,
    discovery_port: Annotated[
        int | None,
        Option(metavar="PORT", min=0, max=65535, help="Prometheus's discovery port. Default: 9190 if free."),
    ] = None,
    state_dir: Annotated[
        Path | None,
        Option(
            metavar="DIR",
            help="Holds cold KV, packed weights and MCP commands' files. "
            "Default: ~/.local/state/tercet/POOL. "
            "If given, the metrics addresses are listed there too.",
        ),
    ] = None,
    cpu: Annotated[
        bool, Option("--cpu", help="Run on the CPU, whatever hardware the manifest names.")
    ] = False,
) -> None:
    """Serve a pool on this machine, until Ctrl-C."""
    from tercet.common.signals import exit_on_stop_signals
    from tercet.startup import gc_paused

    exit_on_stop_signals()
    from tercet.local.spawn import PrestartedGateway

    with PrestartedGateway() as prestarted:
        with gc_paused():
            from tercet.local.processes import ApiOptions
            from tercet.local.up import serve_locally

        api = ApiOptions(host, port, keys and keys.absolute())
        serve_locally(prestarted, file, api, discovery_port, state_dir, cpu=cpu)


@app.command()
def validate(
    file: ManifestFile,
    models: Annotated[
        bool,
        Option(
            "--models",
            help="Also say each model's call format, reasoning and context, and which engines can run it. "
            "This downloads its config, tokenizer and template, but no weights.",
        ),
    ] = False,
) -> None:
    """Check a manifest, with no cluster. Only --models uses the network."""
    from tercet.common.manifests import load_manifest
    from tercet_core.engines.images import image_notes

    manifest = load_manifest(file)
    for pool in manifest.pools:
        print(f"{pool.kind} {pool.metadata.name} is valid")
        for note in image_notes(pool, manifest.accelerators):
            print(f"note: {pool.metadata.name}: {note}", file=sys.stderr)
    if models:
        from tercet.validate import check_models

        check_models(manifest)


@app.command()
def render(
    file: ManifestFile,
    image: Annotated[
        str | None, Option("--image", metavar="IMAGE", help="The operator's image. Default: tercet:VERSION.")
    ] = None,
    namespace: Annotated[
        str, Option("--namespace", "-n", metavar="NAME", help="The namespace of pools that name none.")
    ] = "default",
) -> None:
    """Print the Kubernetes objects that the operator would make."""
    from tercet.common.manifests import load_manifest, render_manifest

    print(render_manifest(load_manifest(file), image or f"tercet:{_version()}", namespace), end="")


@app.command()
def run(
    role: Annotated[
        RoleName, Argument(metavar="ROLE", help="gateway, prefill, decode, tools, operator or vllm-proxy.")
    ],
    settings: Annotated[
        Path | None, Option(metavar="FILE", help="Settings as JSON. Default: $TERCET_SETTINGS.")
    ] = None,
    supervised: Annotated[bool, Option("--supervised", hidden=True)] = False,
) -> None:
    """Run one role, as each pod and local process does."""
    from tercet.run import run_role

    run_role(role, settings, supervised=supervised)


@app.command()
def conform(
    address: Annotated[str, Argument(metavar="ADDRESS", help="An idle worker's HOST:PORT.")],
    model: Annotated[
        str | None, Option("--model", metavar="NAME", help="The model to test. Default: the first.")
    ] = None,
    model_files: Annotated[
        Path | None, Option(metavar="DIR", help="A copy of the model. Default: the worker's source.")
    ] = None,
    dial: Annotated[
        str, Option(metavar="HOST[:PORT]", help="Where a decode worker can reach this command.")
    ] = "127.0.0.1",
    listen: Annotated[
        str | None, Option(metavar="HOST", help="The address to bind. Default: the host of --dial.")
    ] = None,
    rule: Annotated[
        list[str] | None, Option(metavar="NAME", help="Run only this rule. May be repeated.")
    ] = None,
    secrets: Annotated[
        Path | None, Option(metavar="DIR", help="The worker's `trust.secrets_dir`, or a copy.")
    ] = None,
    tls: Annotated[
        Path | None, Option(metavar="DIR", help="The worker's `trust.tls_dir`, or a copy.")
    ] = None,
    tls_name: Annotated[
        str | None, Option(metavar="NAME", help="With --tls, the worker's `trust.tls_name`.")
    ] = None,
    timeout: Annotated[int, Option(metavar="SECONDS", min=1, help="The time limit per rule.")] = 300,
    drain: Annotated[bool, Option("--drain", help="At the end, wait for you to stop the worker.")] = False,
) -> None:
    """Test a worker against the protocol."""
    import asyncio

    from tercet.conform import suite

    options = suite.ConformOptions(
        model, model_files, dial, listen, rule or (), timeout, drain, secrets, tls, tls_name
    )
    if not asyncio.run(suite.conform(address, options, typer.echo)):
        raise typer.Exit(1)


app.command()(bench)
app.add_typer(plan, name="plan")


@app.command(hidden=True)
def fetch(report: Annotated[Path, Argument(help="The file to write commits and sizes to.")]) -> None:
    """Resolve and download the models in $TERCET_SETTINGS, as a pool's fetch Job does."""
    from tercet.run import run_fetch

    run_fetch(report)


@app.command(hidden=True)
def copy_plugins(package: str, folder: Path) -> None:
    """Copy a package that a third-party server loads, as an init container in the server's pod does."""
    from tercet_core.engines import plugins

    plugins.copy_plugins(package, folder)


def main() -> None:
    try:
        app(prog_name="tercet")
    except TercetError as error:
        for line in str(error).splitlines():
            print(f"error: {line}", file=sys.stderr)
        sys.exit(error.exit_code)
