"""`tercet up`: read the pool, check the machine, fetch the models, then run the roles until told to stop."""

import os
import secrets
import signal
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path

from tercet.common.manifests import file_name, load_manifest
from tercet.common.signals import exit_on_stop_signals, stop_signals
from tercet.local.banner import ready_banner
from tercet.local.child import ChildProcess
from tercet.local.credentials import protected_paths, require_keys, require_safe_grants, require_secrets
from tercet.local.gpus import gpus_of
from tercet.local.hardware import nvidia_gpus, on_cpu, require_hardware
from tercet.local.metrics_targets import bind_discovery, list_targets, serve_discovery, targets_file
from tercet.local.models import (
    converted_tokenizer,
    discard_partial_downloads,
    fetch_adapters,
    fetch_models,
    pin_sources,
    plugin_folder,
    server_folders,
)
from tercet.local.ports import free_ports, reserve_port
from tercet.local.processes import ApiOptions, plan_processes, pool_environment
from tercet.local.spawn import PrestartedGateway
from tercet.local.state import prepare_state_dir
from tercet.local.supervisor import ProcessSupervisor
from tercet_core.engines.driver import ModelFacts, read_size
from tercet_core.engines.registry import enabled_drivers
from tercet_core.errors import ManifestError
from tercet_core.runtime.host import available_cpus

DEMO = Path(__file__).with_name("demo.yaml")


def serve_locally(
    prestarted: PrestartedGateway,
    file: Path | None,
    api: ApiOptions,
    discovery_port: int | None,
    state_dir: Path | None,
    *,
    cpu: bool,
) -> None:
    require_keys(api)
    manifest, source = load_manifest(file or DEMO, local=True), file_name(file or DEMO)
    if len(manifest.pools) > 1:
        names = ", ".join(pool.metadata.name for pool in manifest.pools)
        raise ManifestError(f"{source}: has several pools ({names}); give `tercet up` a file with one")
    (pool,) = manifest.pools
    # This process needs the pool's variables too, because they may say how to reach the hub.
    os.environ.update(pool_environment(pool.spec.env, os.environ))
    if cpu:
        pool = on_cpu(pool, manifest.accelerators)
    require_hardware(pool, manifest.accelerators)
    require_secrets(pool, os.environ)
    with reserve_port(api.port, api.host), bind_discovery(discovery_port):
        pass  # Report a port that is in use before the download, and not after it.
    state = prepare_state_dir(pool, state_dir)
    require_safe_grants(pool, protected := protected_paths(pool, api, state))
    exit_on_stop_signals(prestarted.kill_gateway, discard_partial_downloads)
    try:
        pool = pin_sources(pool)
        adapters = fetch_adapters(pool)
        pool, model_dirs = fetch_models(pool, manifest.accelerators)
    except ManifestError as error:
        raise ManifestError(f"{source}: {error}") from None

    def announce(children: Sequence[ChildProcess]) -> None:
        with suppress(OSError):
            print(ready_banner(children, discovery.url), flush=True)

    with ExitStack() as running:
        model_dirs = running.enter_context(server_folders(pool, manifest.accelerators, model_dirs))
        tokenizer_dir = running.enter_context(converted_tokenizer(pool, manifest.accelerators, model_dirs[0]))
        with reserve_port(api.port, api.host) as port:
            discovery = running.enter_context(serve_discovery(discovery_port))
            plan = plan_processes(
                pool,
                manifest.accelerators,
                api=replace(api, port=port),
                secret=secrets.token_urlsafe(32),
                free_ports=free_ports(running),
                cpus=available_cpus(),
                state_dir=state,
                model_facts=ModelFacts.read(model_dirs, tokenizer_dir, adapters),
                sizes=[read_size(folder) for folder in model_dirs],
                environment=os.environ,
                protected=protected,
                gpus=nvidia_gpus() if any(map(gpus_of, enabled_drivers(pool, manifest.accelerators))) else 0,
                plugin_dir=running.enter_context(plugin_folder(pool, manifest.accelerators)),
            )
        discovery.targets = list_targets(plan)
        if state_dir is not None:
            running.enter_context(targets_file(discovery.targets, state_dir))
        try:
            prestarted.run(lambda gateway: ProcessSupervisor(plan, announce, gateway).run())
        finally:
            for number in stop_signals():  # Nothing is left to stop.
                signal.signal(number, signal.SIG_IGN)
