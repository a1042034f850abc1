"""`tercet run`: runs one role. Each imports only its own package, which keeps it quick to start and small."""

import os
from functools import partial
from pathlib import Path

from tercet.startup import attach_to_supervisor, continue_in_child, gc_paused
from tercet_core.errors import ManifestError
from tercet_core.runtime.logs import configure_logging
from tercet_core.runtime.tracing import configure_tracing
from tercet_core.settings.process import SETTINGS_VARIABLE, GatewaySettings, ToolSettings, WorkerSettings
from tercet_core.settings.proxy import PROXY_ROLE, ProxySettings


def run_role(role: str, settings_file: Path | None, *, supervised: bool) -> None:
    if os.getpid() == 1:
        continue_in_child()
    configure_logging(role)
    if role == "operator":
        _run_operator(settings_file)
        return
    configure_tracing(role)
    read = attach_to_supervisor if supervised else partial(_read_settings, settings_file)
    # The gateway imports before it reads, because `tercet up` starts it before the settings exist.
    if role == "gateway":
        with gc_paused():
            from tercet_gateway import server as gateway
        gateway.run(GatewaySettings.from_json(read()), settings_file)
    elif role == "tools":
        with gc_paused():
            from tercet_tools import server as tools
        tools.run(ToolSettings.from_json(read()))
    elif role == PROXY_ROLE:
        with gc_paused():
            from tercet_gateway import vllm_proxy
        vllm_proxy.run(ProxySettings.from_json(read()))
    else:
        _run_worker(role, WorkerSettings.from_json(read()))


def run_fetch(report: Path) -> None:
    from tercet_core.models.fetch import FetchSettings, fetch_all, require_writable_if_empty
    from tercet_core.models.stores.progress import serve_progress
    from tercet_core.settings.reports import PROGRESS_PORT

    configure_logging("fetch")
    os.umask(0o002)  # Pods of other users in our group, root included, can then add to a shared claim.
    settings = FetchSettings.from_json(_read_settings(None))
    if settings.weights and (home := os.environ.get("HF_HOME")):
        require_writable_if_empty(Path(home))
    if settings.progress_host:
        serve_progress(settings.progress_host, PROGRESS_PORT)
    report.write_text(fetch_all(settings).to_json())


def _run_operator(settings_file: Path | None) -> None:
    if settings_file is not None:
        raise ManifestError("the operator takes no --settings; it reads its environment")
    from tercet_operator.server import run

    run()


def _run_worker(role: str, settings: WorkerSettings) -> None:
    if settings.role != role:
        raise ManifestError(f"these settings are for {settings.role}, not {role}")
    if settings.backend == "fused":  # It multiplies nothing with NumPy, whose threads spin as they start.
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    with gc_paused():
        from tercet_workers.server import run

    run(settings)


def _read_settings(file: Path | None) -> str | bytes:
    if file is not None:
        try:
            return file.read_bytes()
        except OSError as error:
            raise ManifestError(f"cannot read {file}: {error.strerror}") from None
    if not os.environ.get(SETTINGS_VARIABLE):
        raise ManifestError(
            f"give --settings FILE or set {SETTINGS_VARIABLE}; to serve a manifest, use `tercet up`"
        )
    return os.environ[SETTINGS_VARIABLE]
