"""What a worker process reports to its callers: its identity, its models, its load and its cache."""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.metadata import version

from tercet_core.runtime.credentials import PoolCredentials
from tercet_core.runtime.metrics.worker import WorkerMetrics
from tercet_core.settings.process import WorkerRole
from tercet_proto.v1 import worker_pb2 as pb
from tercet_workers.engine.engine import Engine
from tercet_workers.kv_transfer.peers import PeerChannels
from tercet_workers.models.switcher import ModelSwitcher
from tercet_workers.service.cache_feed import CacheFeed
from tercet_workers.service.messages import RefusedRequestError

_ROLES = {"prefill": pb.ROLE_PREFILL, "decode": pb.ROLE_DECODE}
_ROOM_STEPS = 2
"""One running step and one queued keep prefill busy. Other prompts wait in the gateway, for any worker."""


@dataclass(eq=False)
class ModelWorker:
    """A prefill or decode worker: its engines, and the state that all of its calls share."""

    role: WorkerRole
    engines: Sequence[Engine]
    switcher: ModelSwitcher
    cache_feed: CacheFeed
    metrics: WorkerMetrics
    credentials: PoolCredentials

    def __post_init__(self) -> None:
        self.peers = PeerChannels(self.credentials)
        self.draining = False
        backend = self.engines[0].model.backend
        self.info = pb.WorkerInfo(
            instance=secrets.token_hex(16),
            role=_ROLES[self.role],
            models=[engine.model.info for engine in self.engines],
            implementation=f"tercet {version('tercet')}, {backend.description}",
            prefill_room_tokens=_ROOM_STEPS * backend.max_step_tokens if self.role == "prefill" else 0,
        )
        for model in self.info.models:
            model.prompt_logprobs = True  # The scheduler does this, on any back end.

    def is_stuck(self) -> bool:
        """The engines share one thread, so a step that hangs holds up all of them."""
        return any(engine.stuck for engine in self.engines)

    def load(self) -> pb.Load:
        load = pb.Load(absent_models=self.switcher.absent())
        for engine in self.engines:
            engine.add_load(load)
        return load

    def holds(self, key: bytes) -> bool:
        return any(key in engine.cache for engine in self.engines)

    def keys(self) -> list[bytes]:
        """The keys of the pages in every tier."""
        hot = [key for engine in self.engines for key in engine.cache.hot.keys()]  # noqa: SIM118
        return hot + self.engines[0].cache.store.keys()

    def decoder(self, model: str) -> Engine:
        """The engine for a Start or a Pause. Raises RefusedRequestError."""
        if self.role != "decode":
            raise RefusedRequestError(pb.Failure.CODE_UNAVAILABLE, "this is not a decode worker")
        if self.draining:
            raise RefusedRequestError(pb.Failure.CODE_UNAVAILABLE, "this worker is draining")
        for engine in self.engines:
            if engine.model.info.name == model:
                return engine
        raise RefusedRequestError(pb.Failure.CODE_UNAVAILABLE, f"this worker does not serve {model!r}")

    def engines_for(self, fingerprint: bytes) -> list[Engine]:
        """The engines for a fingerprint, longest context first. Two names can stand for the same weights."""
        matching = [engine for engine in self.engines if engine.model.info.fingerprint == fingerprint]
        return sorted(matching, key=lambda engine: -engine.model.info.max_tokens)
