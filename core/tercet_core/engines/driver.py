"""`EngineDriver`, the interface between an engine and the code that deploys it.

Drivers return plain data. The operator turns it into pods, and `tercet up` into processes.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar, Self

from tercet_core.engines.group import WorkerGroup
from tercet_core.errors import FieldError, FieldPath
from tercet_core.models.adapters import LocalAdapter
from tercet_core.models.checkpoint import Checkpoint
from tercet_core.models.config import ModelConfig
from tercet_core.models.sizing import ModelSize, size_of
from tercet_core.models.vision import takes_images
from tercet_core.resources.accelerator import Accelerators, find_accelerator
from tercet_core.resources.base import ValidationRule
from tercet_core.resources.pool import InferencePool, PoolSpec
from tercet_core.settings.process import EngineName, WorkerSettings

ModelSizes = Sequence[ModelSize | None]
"""The size of each of the pool's models, in order. None for a model whose size is unknown."""

STARTUP_SECONDS = 3600
"""How long a worker may take to fetch and load its models."""
RANK_VARIABLE = "TERCET_NODE_RANK"
"""In a replica of several pods, a pod's number. The leader, which alone takes requests, has 0."""
LEADER_VARIABLE = "TERCET_LEADER_HOST"


class MissingImageError(FieldError):
    """No image is known for a group. Only a cluster needs one."""


class IncompatibleGroupsError(FieldError):
    """A decode group cannot receive KV from the prefill group."""

    def __init__(self, path: FieldPath, message: str, fix: str, settings: Collection[str]) -> None:
        super().__init__(path, message, fix)
        self.settings = settings
        """The names of the engine's settings that must be equal and are not."""


@dataclass(frozen=True)
class HttpServer:
    """A third-party program that serves a model over HTTP, in place of a Tercet worker.

    It reads neither Tercet's settings nor the pool's credentials. An API key protects it, and a proxy
    sidecar adds mutual TLS. Each server needs `devices` GPUs to itself, also on one machine.
    """

    program: str
    packages: str
    """What a user must install to get `program`."""
    plugin_package: str
    """Tercet's package that runs in the server's Python environment. Its `__main__` starts the server."""
    health_path: str
    key_variable: str
    """The environment variable that holds its API key."""
    address_variables: tuple[str, ...]
    """Variables that must hold the address at which its peers reach it."""
    network_variables: tuple[str, ...]
    """Other variables that describe a cluster's network. `tercet up` does not pass them on."""
    pod_env: Mapping[str, str]
    """Variables that it needs only in a pod."""
    plaintext_kv: str
    """What a handoff sends unencrypted even with mutual TLS, in words for the `Encrypted` condition."""


@dataclass(frozen=True)
class ServerInputs:
    """What the user's arguments make an `HttpServer` read, beyond its model's usual files."""

    files: tuple[str, ...] = ()
    """Patterns of more of the model's files, such as its code."""
    needs_hub: bool = False
    """The server itself downloads something else, such as a draft model."""
    runs_code: bool = False
    """The server runs the model's own code."""


@dataclass(frozen=True)
class ModelFacts:
    """What fetching a pool's models has shown, and where their files are. The defaults: not yet fetched."""

    folders: Sequence[Path] = ()
    """One for each model, if the workers are not to download them."""
    images: bool = False
    """A model takes images."""
    recurrent: bool = False
    """A model has layers with recurrent state."""
    tokenizer_dir: Path | None = None
    """A conversion of the model's vocabulary, for a server that could not read the model's own."""
    adapters: Sequence[LocalAdapter] = ()
    """One for each of the models' `adapters`."""
    checkpoint: Checkpoint | None = None
    """That of the first model."""

    @classmethod
    def read(
        cls, folders: Sequence[Path], tokenizer_dir: Path | None = None, adapters: Sequence[LocalAdapter] = ()
    ) -> Self:
        configs = [ModelConfig.read(folder) for folder in folders]
        images, recurrent = any(map(takes_images, folders)), any(it.recurrent for it in configs)
        return cls(folders, images, recurrent, tokenizer_dir, adapters, Checkpoint.of(configs[0]))


@dataclass(frozen=True)
class WorkerPlacement:
    """What the operator or `tercet up` decides for one worker: its addresses, folders and CPUs."""

    host: str
    port: int
    extra_port: int | None = None
    """The first of `EngineDriver.extra_ports`, for metrics or KV transfers. None: the engine's default."""
    threads: int | None = None
    """The worker's share of the machine's CPUs. The manifest's `threads` overrides it."""
    cold_dir: Path | None = None
    packed_dir: Path | None = None
    model_facts: ModelFacts = ModelFacts()
    plugin_dir: Path | None = None
    """The folder with `HttpServer.plugin_package`, if that starts the server."""
    runtime_prefix: str | None = None
    """With `plugin_dir`, the start of the paths of this worker's private files, such as `/tmp/tercet-`.

    Their folder exists, only this user can enter it, and they are short enough for a socket.
    """
    shares_network: bool = False
    """Others' programs reach its loopback, so with `plugin_dir` it must demand its key on every route."""
    older_pods: bool = False
    """The pool keeps the pods of an earlier release, so its command must not change."""


@dataclass(frozen=True)
class WorkerCommand:
    """How to start one worker."""

    args: tuple[str, ...]
    """The arguments of `tercet`, or of `HttpServer.program`. No shell reads them."""
    settings: WorkerSettings | None = None
    """The settings of a Tercet worker. An `HttpServer` has none."""
    env: Mapping[str, str] = field(default_factory=dict)
    """Defaults, which the pool's `env` overrides."""
    loopback_env: Mapping[str, str] = field(default_factory=dict)
    """Variables that keep all of the worker's traffic on 127.0.0.1, for `tercet up`."""
    drains: bool = True
    """Whether the worker finishes its requests after SIGTERM."""


class EngineDriver(ABC):
    """Validates one worker group, and says how to run its workers on one engine."""

    rules: ClassVar[tuple[ValidationRule, ...]]
    """Checks of a `PoolSpec` that the API server makes too. Build them with `engine_rule`."""
    port_name: ClassVar[str]
    """The name of the port in the group's Service. Gateways choose their client by it, so it is unique."""
    port: ClassVar[int]
    http_server: ClassVar[HttpServer | None] = None
    """None if the workers are Tercet processes, which speak the worker protocol."""

    def __init__(self, pool: InferencePool, group: WorkerGroup, accelerators: Accelerators) -> None:
        self.pool = pool
        self.group = group
        self.accelerator = find_accelerator(accelerators, group.spec.accelerator, group.path)
        self._accelerators = accelerators

    @abstractmethod
    def validate(self, sizes: ModelSizes) -> None:
        """Raises a ManifestError if the group cannot work on its hardware with these models."""

    def refuse_ignored(self) -> None:  # noqa: B027 - optional
        """Raises a FieldError for an engine's argument that has no effect. The group could run with it."""

    def validate_config(self, config: ModelConfig) -> None:  # noqa: B027 - optional
        """Raises a TercetError if the engine, given this group's arguments and devices, refuses the model."""

    def server_inputs(self) -> ServerInputs:
        return ServerInputs()

    def validate_checkpoint(self, checkpoint: Checkpoint) -> None:  # noqa: B027 - optional
        """Raises a FieldError if the group's devices cannot divide the checkpoint, or cannot hold it."""

    def why_text_only(self) -> str:
        """Why the group takes no images even with a vision model. Empty if it takes them."""
        return "they need engine: vllm"

    def validate_handoff(self) -> None:  # noqa: B027 - optional
        """Raises an IncompatibleGroupsError if this decode group cannot receive KV from prefill."""

    @abstractmethod
    def command(self, placement: WorkerPlacement, sizes: ModelSizes) -> WorkerCommand: ...

    @property
    def extra_ports(self) -> int:
        """How many consecutive ports a replica needs beside each pod's own."""
        return 1

    def image(self, default: str) -> str:
        """The workers' image. `default` is Tercet's own. Raises MissingImageError if none is known."""
        return self.named_image or default

    @property
    def named_image(self) -> str | None:
        """The image that the manifest or the AcceleratorClass names for this group, if any."""
        patched = self.group.spec.container_patch(self.group.role).get("image")
        of_class: str | None = getattr(self.accelerator.spec.scheduling.images, self.group.engine)
        if isinstance(patched, str):
            return patched
        return self.group.spec.image or self._pool_image() or of_class

    @abstractmethod
    def host_memory(self, sizes: ModelSizes) -> int | None:
        """An estimate of the bytes of host memory that one worker needs. None if there is no estimate."""

    @abstractmethod
    def local_memory(self, model_dirs: Sequence[Path]) -> int:
        """Like `host_memory`, but reads the models' configs. Raises a TercetError if a model cannot run."""

    @abstractmethod
    def shared_memory(self) -> int:
        """The size of a pod's /dev/shm, in bytes."""

    def metrics_namespaces(self) -> Sequence[str] | None:
        """The namespaces whose pods may scrape the workers' metrics. None: all."""
        return None

    @property
    def builtin_backend(self) -> str | None:
        """The workers' back end, if it is one of Tercet's own. Any other may run more architectures."""
        return None

    @classmethod
    def adapt_to_cpu(cls, pool: InferencePool) -> InferencePool:
        """The pool without those of the engine's settings that need an accelerator, for `tercet up --cpu`."""
        return pool

    def _pool_image(self) -> str | None:
        """An image that the pool names for all the groups of this engine."""
        return None


def engine_rule(
    engine: EngineName, message: str, fix: str, cel: str, holds: Callable[[PoolSpec], bool]
) -> ValidationRule:
    """A rule that applies only to the pools of one engine."""
    return ValidationRule(
        message, f"self.engine != '{engine}' || ({cel})", lambda it: it.engine != engine or holds(it), fix
    )


def read_size(model_dir: Path) -> ModelSize | None:
    return size_of(ModelConfig.read(model_dir))
