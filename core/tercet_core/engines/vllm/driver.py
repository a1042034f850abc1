"""Validates a group of vLLM servers, and builds their `vllm serve` command and environment."""

import math
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

from tercet_core.engines.driver import (
    EngineDriver,
    HttpServer,
    MissingImageError,
    ModelSizes,
    ServerInputs,
    WorkerCommand,
    WorkerPlacement,
    read_size,
)
from tercet_core.engines.group import with_group_specs, worker_groups
from tercet_core.engines.vllm.adapters import check_adapters
from tercet_core.engines.vllm.command import PLUGIN_PACKAGE, drains, manifest_arguments, serve_arguments
from tercet_core.engines.vllm.config import VllmConfig
from tercet_core.engines.vllm.environment import (
    ADDRESS_VARIABLES,
    Ports,
    loopback_environment,
    server_environment,
)
from tercet_core.engines.vllm.files import server_inputs
from tercet_core.engines.vllm.fit import check_division, check_fit, check_pair_division
from tercet_core.engines.vllm.handoff import check_pair, pairing_digest
from tercet_core.engines.vllm.identity import VllmIdentity
from tercet_core.engines.vllm.ignored import refuse_ignored
from tercet_core.engines.vllm.images import why_text_only
from tercet_core.engines.vllm.kv_events import kv_events
from tercet_core.engines.vllm.offloading import check_warm, warm_bytes, warm_tokens
from tercet_core.engines.vllm.rules import VLLM_RULES, pair_is_checked
from tercet_core.errors import FieldError, UnsupportedModelError, format_path
from tercet_core.models.checkpoint import Checkpoint
from tercet_core.models.config import ModelConfig
from tercet_core.models.sizing import DEFAULT_CONTEXTS, MIB, ModelSize
from tercet_core.resources.pool import InferencePool
from tercet_core.resources.quantity import to_bytes
from tercet_core.settings.process import HTTP_PORT
from tercet_core.settings.proxy import KEY_VARIABLE

_RUNTIME_BYTES_PER_DEVICE = 2048 * MIB
_SHARED_BYTES_PER_DEVICE = 2048 * MIB
"""A server's processes pass each step's input and output through /dev/shm."""
_DEMAND_KEY = "--middleware=tercet_vllm.api_key.ApiKeyMiddleware"
_MIN_KV_BYTES = 256 * MIB
_UNKNOWN_KV_BYTES = 4096 * MIB


class VllmDriver(EngineDriver):
    """Runs a group as stock vLLM servers, which hand KV over through NIXL."""

    rules = VLLM_RULES
    port_name, port = "http", HTTP_PORT
    http_server = HttpServer(
        program="vllm",
        packages="vllm and nixl",
        plugin_package=PLUGIN_PACKAGE,
        health_path="/health",
        key_variable=KEY_VARIABLE,
        address_variables=ADDRESS_VARIABLES,
        network_variables=("VLLM_NIXL_SIDE_CHANNEL_PORT", "UCX_NET_DEVICES", "UCX_TLS"),
        # vLLM and its compilers keep caches in the home folder, and PyTorch asks for the user's name.
        pod_env={"HOME": "/tmp", "XDG_CACHE_HOME": "/tmp/.cache", "USER": "vllm"},
        plaintext_kv="KV from prefill to decode, and NIXL's side channel, which sets that up",
    )

    def validate(self, sizes: ModelSizes) -> None:
        check_adapters(self.pool.spec.models[0], self._config)
        check_warm(self._config, sizes[0], self._runtime_bytes)
        if any(variable.name == KEY_VARIABLE for variable in self.pool.spec.env):
            raise FieldError(("spec", "env"), f"remove {KEY_VARIABLE}, since Tercet sets the servers' key")

    def refuse_ignored(self) -> None:
        refuse_ignored(self.pool.spec, self.group)

    def validate_handoff(self) -> None:
        prefill, decode = (driver._config for driver in self._pair)
        if pair_is_checked(self.pool.spec):
            check_pair(prefill, decode)

    def validate_config(self, config: ModelConfig) -> None:
        self.validate_checkpoint(Checkpoint.of(config))
        wanted, variables = self.pool.spec.models[0].max_context, {it.name for it in self.pool.spec.env}
        extended = "--hf-overrides" in self._config.options or "VLLM_ALLOW_LONG_MAX_MODEL_LEN" in variables
        if wanted and not extended and wanted > (longest := config.vllm_context(wanted)):
            raise UnsupportedModelError(
                f"maxContext is {wanted}, but {config.label} allows {longest}; "
                "lower it, or raise max_position_embeddings with --hf-overrides"
            )

    def validate_checkpoint(self, checkpoint: Checkpoint) -> None:
        check_division(self._config, checkpoint)
        check_fit(self._config, self.accelerator.spec.capabilities, checkpoint)
        if self.group.role == "decode" and pair_is_checked(self.pool.spec):
            check_pair_division(self._pair[0]._config, self._config, checkpoint)

    def server_inputs(self) -> ServerInputs:
        return server_inputs(self._config.options)

    def why_text_only(self) -> str:
        return why_text_only(
            [it._config for it in self._pair if it.group.enabled or it.group.role == "decode"]
        )

    def command(self, placement: WorkerPlacement, sizes: ModelSizes) -> WorkerCommand:
        pool, config, size = self.pool.spec, self._config, sizes[0]
        identity = self._identity(size, placement)
        own = serve_arguments(pool, config, placement, identity, self._kv_bytes(size))
        events = kv_events(pool, config, placement)
        guard = [_DEMAND_KEY] if placement.plugin_dir and placement.shares_network else []
        return WorkerCommand(
            (*own, *events.args, *guard, *manifest_arguments(pool, config, placement)),
            env=server_environment(config, placement) | events.env,
            loopback_env=loopback_environment(on_cpu=config.on_cpu),
            drains=drains(config),
        )

    @property
    def extra_ports(self) -> int:
        return Ports.needed(self._config.layout)

    def image(self, default: str) -> str:
        if image := self.named_image:
            return image
        if not self.group.enabled:  # It has no pods, but its Deployment must name an image.
            return self._pair[1].image(default)
        raise MissingImageError(
            (*self.group.path, "accelerator"),
            f"no vLLM image is known for {self.group.spec.accelerator}",
            f"set {format_path(self.group.path)}.image, or scheduling.images.vllm in the AcceleratorClass",
        )

    def host_memory(self, sizes: ModelSizes) -> int:
        if not self._config.on_cpu:
            return self._runtime_bytes + warm_bytes(self.group)
        (size,) = sizes
        weights = size.weight_bytes * self._data_size // self.group.spec.nodes if size else 0
        return self._runtime_bytes + weights + (self._kv_bytes(size) or 0)

    def local_memory(self, model_dirs: Sequence[Path]) -> int:
        sizes = [read_size(folder) for folder in model_dirs]
        self.validate(sizes)
        (size,), (folder,) = sizes, model_dirs
        checkpoint = Checkpoint.of(ModelConfig.read(folder))
        self.validate_checkpoint(checkpoint.model_copy(update={"stored_bytes": None}))  # Any GPU serves here.
        if size and checkpoint.quantization:  # The size is that of the weights once widened.
            size = size._replace(weight_bytes=0)
        return self.host_memory([size])

    def shared_memory(self) -> int:
        steps = self.group.cap_shared_memory(_SHARED_BYTES_PER_DEVICE * self.group.spec.devices)
        return steps + warm_bytes(self.group)

    def metrics_namespaces(self) -> Sequence[str]:
        """Not all by default, because without mutual TLS the port with the metrics also takes requests."""
        given = self.pool.spec.vllm.metrics_namespaces if self.pool.spec.vllm else None
        return ["monitoring"] if given is None else given

    @classmethod
    def adapt_to_cpu(cls, pool: InferencePool) -> InferencePool:
        """Drops fp8, block sizes, transfer settings, the groups' own arguments and KV offloading."""
        specs = {}
        for group in worker_groups(pool.spec):
            kv_cache = group.spec.kv_cache.model_copy(update={"warm": None})
            specs[group.name] = group.spec.model_copy(update={"kv_cache": kv_cache, "vllm": None})
        spec = with_group_specs(pool, specs).spec
        models = [
            it.model_copy(update={"weights": "auto"}) if it.weights == "fp8" else it for it in spec.models
        ]
        shared = spec.vllm and spec.vllm.model_copy(update={"block_size": None, "transfer": None})
        return pool.model_copy(update={"spec": spec.model_copy(update={"models": models, "vllm": shared})})

    def _pool_image(self) -> str | None:
        """`spec.vllm.image`. In a pool of mixed hardware it cannot be the image of a class's own vendor."""
        hardware = {group.spec.accelerator for group in worker_groups(self.pool.spec) if group.enabled}
        if len(hardware) > 1 and self.accelerator.spec.scheduling.needs_vendor_image:
            return None
        return self.pool.spec.vllm.image if self.pool.spec.vllm else None

    @cached_property
    def _config(self) -> VllmConfig:
        return VllmConfig(self.pool.spec, self.group, self.accelerator, self.named_image)

    @cached_property
    def _pair(self) -> list["VllmDriver"]:
        """The drivers of the prefill group and the decode group."""
        return [VllmDriver(self.pool, group, self._accelerators) for group in worker_groups(self.pool.spec)]

    @property
    def _runtime_bytes(self) -> int:
        return _RUNTIME_BYTES_PER_DEVICE * self.group.spec.devices

    @property
    def _data_size(self) -> int:
        """`parallelism.data`. Each engine has a KV cache of its own, and at most one copy of the weights."""
        return self.group.spec.parallelism.data if self.group.spec.parallelism else 1

    def _identity(self, size: ModelSize | None, placement: WorkerPlacement) -> VllmIdentity:
        images = placement.model_facts.images and not self.why_text_only()
        shared, (model,) = self.pool.spec.vllm, self.pool.spec.models
        return VllmIdentity(
            name=model.name,
            source=model.source,
            revision=model.revision,
            task=model.task or "generate",
            pairing=pairing_digest([driver._config for driver in self._pair], placement, images=images),
            any_version=shared is not None and not shared.check_pair,
            warm_tokens=warm_tokens(self._config, size),
            images=images,
        )

    def _kv_bytes(self, size: ModelSize | None) -> int | None:
        """None lets vLLM fill the device. A CPU always gets a size, or vLLM would fill the whole machine."""
        cache = self.group.spec.kv_cache
        if cache.hot.size is not None:
            return to_bytes(cache.hot.size)
        if not self._config.on_cpu:
            return None
        if size is None:
            return _UNKNOWN_KV_BYTES
        context = self.pool.spec.models[0].max_context or size.max_context
        token_bytes = size.token_bytes(cache.format)
        engines = math.ceil(self._data_size / self.group.spec.nodes)
        return max(DEFAULT_CONTEXTS * context * token_bytes, _MIN_KV_BYTES) * engines
