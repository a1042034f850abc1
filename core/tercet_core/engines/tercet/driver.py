"""Validates a group of Tercet's own workers, and turns it into their `WorkerSettings`."""

from collections.abc import Sequence
from pathlib import Path

from tercet_core.engines.driver import EngineDriver, ModelSizes, WorkerCommand, WorkerPlacement, engine_rule
from tercet_core.errors import FieldError
from tercet_core.models.backend_features import BUILT_IN_FEATURES, runnable_shape
from tercet_core.models.sizing import MIB, check_sizes, estimate_memory, plan_memory
from tercet_core.resources.accelerator import PYTORCH_BACKENDS
from tercet_core.resources.quantity import to_bytes, to_seconds
from tercet_core.settings.process import GRPC_PORT, METRICS_PORT, WORKER_ROLES, WorkerSettings

_UNPLACED = WorkerPlacement(host="", port=GRPC_PORT)


class TercetDriver(EngineDriver):
    """Runs a group as `tercet run prefill` or `tercet run decode`."""

    rules = (
        engine_rule(
            "tercet",
            "vllm, prefill.vllm and decode.vllm need engine: vllm",
            "set that, or remove them",
            "!has(self.vllm) && !self.?prefill.?vllm.hasValue() && !self.?decode.?vllm.hasValue()",
            lambda it: (it.vllm, it.prefill.vllm, it.decode.vllm) == (None, None, None),
        ),
        engine_rule(
            "tercet",
            "nodes and parallelism need engine: vllm",
            "set that, or remove them and add replicas",
            " && ".join(
                f"self.?{role}.?nodes.orValue(1) == 1 && !self.?{role}.?parallelism.hasValue()"
                for role in WORKER_ROLES
            ),
            lambda it: all(role.nodes == 1 and not role.parallelism for role in (it.prefill, it.decode)),
        ),
        engine_rule(
            "tercet",
            "weights: fp8 needs engine: vllm",
            "set that, or use auto or bf16",
            "self.models.all(model, model.weights != 'fp8')",
            lambda it: all(model.weights != "fp8" for model in it.models),
        ),
        engine_rule(
            "tercet",
            "adapters need engine: vllm",
            "set that, or merge each adapter into a model of its own",
            "self.models.all(model, !has(model.adapters) || size(model.adapters) == 0)",
            lambda it: not any(model.adapters for model in it.models),
        ),
        engine_rule(
            "tercet",
            "task: embed needs engine: vllm",
            "set that, or task: generate",
            "self.models.all(model, !has(model.task) || model.task != 'embed')",
            lambda it: not it.embeds,
        ),
    )
    port_name, port = "grpc", GRPC_PORT

    def validate(self, sizes: ModelSizes) -> None:
        """A worker would refuse bad sizes too, but a rollout without surge has stopped a good pod by then."""
        if not self.group.enabled:
            return
        self._validate_backend()
        if (needed := self.host_memory(sizes)) is None:
            return
        check_sizes(self._settings(), sizes)
        self.group.require_room_for_warm_tier(needed, "" if all(sizes) else ", plus what the models take")

    def command(self, placement: WorkerPlacement, sizes: ModelSizes) -> WorkerCommand:
        return WorkerCommand(("run", self.group.role), self._settings(placement))

    def host_memory(self, sizes: ModelSizes) -> int | None:
        """Tercet does not know what a vendor's back end needs."""
        return estimate_memory(self._settings(), sizes) if self.builtin_backend else None

    def local_memory(self, model_dirs: Sequence[Path]) -> int:
        self._validate_backend()
        settings = self._settings()
        features = BUILT_IN_FEATURES.get(self._backend)  # Only its worker can ask a vendor's back end.
        shapes = [
            runnable_shape(model, folder, self._backend, features)
            for model, folder in zip(settings.models, model_dirs, strict=True)
        ]
        return plan_memory(settings, shapes).peak_bytes

    def shared_memory(self) -> int:
        devices = self.group.spec.devices if self.accelerator.spec.scheduling.device_name else 0
        return self.group.cap_shared_memory(1024 * MIB * devices if devices else 128 * MIB)

    @property
    def builtin_backend(self) -> str | None:
        return self._backend if self._backend in ("fused", *PYTORCH_BACKENDS) else None

    @property
    def _backend(self) -> str:
        return self.accelerator.spec.scheduling.backend

    def _settings(self, placement: WorkerPlacement = _UNPLACED) -> WorkerSettings:
        pool, spec, cache = self.pool.spec, self.group.spec, self.group.spec.kv_cache
        return WorkerSettings(
            pool=self.pool.metadata.name,
            # Workers get no chat templates, so that editing one restarts no worker.
            models=tuple(model.to_settings() for model in pool.models),
            host=placement.host,
            port=placement.port,
            metrics_port=placement.extra_port or METRICS_PORT,
            drain_seconds=to_seconds(pool.drain_timeout),
            role=self.group.role,
            backend=self._backend,
            threads=spec.threads or placement.threads,
            hot_bytes=None if cache.hot.size is None else to_bytes(cache.hot.size),
            warm_bytes=to_bytes(cache.warm.size) if cache.warm else 0,
            cold_bytes=to_bytes(cache.cold.size) if cache.cold else 0,
            cold_dir=placement.cold_dir if cache.cold else None,
            weight_bytes=None if spec.weight_memory is None else to_bytes(spec.weight_memory),
            packed_dir=None if spec.weight_memory is None else placement.packed_dir,
            kv_format=cache.format,
            wire_format=pool.kv_transfer.format,
            profile=pool.profile if self.group.role == "decode" else "throughput",
        )

    def _validate_backend(self) -> None:
        """Refuses fields that a built-in back end would ignore or fail on. A vendor's checks its own."""
        spec, path = self.group.spec, self.group.path
        runs_on = f"{self.group.name} runs on {spec.accelerator}"
        backend = f"{runs_on}, whose back end {self._backend}"
        if spec.devices > 1 and self._backend == "torch-cuda":
            fix = "remove it and add replicas, or set engine: vllm"
            raise FieldError((*path, "devices"), f"{backend} uses one GPU", fix)
        if spec.devices > 1 and not self.accelerator.spec.scheduling.vendor:
            fix = "remove it, and use threads or replicas"
            message = f"{runs_on}, which has no resourceName or deviceClassName to count"
            raise FieldError((*path, "devices"), message, fix)
        if self._backend == "fused" and spec.kv_cache.format not in ("auto", "bf16"):
            fix = "use auto, or the accelerator cpu-torch"
            raise FieldError((*path, "kvCache", "format"), f"{backend} holds only bf16", fix)
        if self._backend not in PYTORCH_BACKENDS:
            return
        if spec.weight_memory is not None:
            fix = "remove it, or use the accelerator cpu"
            raise FieldError((*path, "weightMemory"), f"{backend} keeps every model's weights in memory", fix)
        for index, model in enumerate(self.pool.spec.models):
            if model.weights == "int8":
                fix = "use auto, or the accelerator cpu"
                raise FieldError(("spec", "models", index, "weights"), f"{backend} lacks int8", fix)
