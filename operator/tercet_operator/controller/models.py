"""Resolves each of a pool's models to a commit, through a Job, and records the result in the pool's status.

The Job is applied only while the status lacks a current record. So a finished Job never runs again, and is
kept only for its log. One that an injected sidecar keeps running is deleted once its result is recorded.
"""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial

from tercet_core.engines.registry import DRIVERS
from tercet_core.errors import EmptyCacheError, ManifestError, ModelNotFoundError, TercetError
from tercet_core.models.fetch import MODELS_PER_JOB, FetchedModel, FetchReport
from tercet_core.models.sizing import ModelSize
from tercet_core.models.stores.transfer import format_bytes
from tercet_core.resources.accelerator import Accelerators
from tercet_core.resources.pool import InferencePool, ModelSource
from tercet_core.resources.status import CheckpointStatus, ModelStatus
from tercet_core.settings.reports import DownloadProgress
from tercet_operator.controller.owned import OwnedObjects
from tercet_operator.kube import names
from tercet_operator.kube.cache import CachedObject
from tercet_operator.kube.kinds import EVENT, JOB, POD, Object, ObjectRef
from tercet_operator.render.defaults import record_for, recorded_size
from tercet_operator.render.fetch import FETCH_CONTAINER, fetch_job
from tercet_operator.render.fetchers import FETCHERS
from tercet_operator.status.diagnosis import diagnose, job_refusal
from tercet_operator.status.pod_reports import poll_download
from tercet_operator.status.ready import ReadyCondition, Reason
from tercet_operator.status.writer import with_status

_LATE_POD_SECONDS = 30
"""How long after a Job has finished its pod may still be missing from the cache."""


@dataclass(frozen=True)
class ModelResolution:
    """The model records that a pool's status is to have, and why any are still missing."""

    records: list[ModelStatus]
    waiting: ReadyCondition | None = None
    """Why some model is not in `records` or in the claim yet. While it is set, the pool is held."""
    needs_polling: bool = False
    """Whether that may change without a watch event."""


class ModelResolver:
    """Runs one pool's fetch Job and reads its result."""

    def __init__(self, owned: OwnedObjects) -> None:
        self._scope, self._owned = owned.scope, owned
        self._pods_without_model: set[str] = set()
        self._outdated_jobs: set[str] = set()

    async def resolve(
        self, pool: InferencePool, accelerators: Accelerators, pods: Mapping[str, Object]
    ) -> ModelResolution:
        """`pods` has each workload's rendered pod spec."""
        jobs = self._scope.all(JOB)
        if self._new_pod_lacks_model() and _claim(pool) and not unresolved_models(pool):
            # Files have gone from the claim, which only the Job may fill. The commits stay as they are.
            self._outdated_jobs = {job.uid for job in jobs}
            emptied = [record.model_copy(update={"claim_name": None}) for record in pool.status.models]
            pool = with_status(pool, models=emptied)
        records, unresolved = pool.status.models, unresolved_models(pool)
        if not unresolved:
            for job in jobs:
                if not self._report(job) or any(map(_has_sidecar_running, self._pods(job))):
                    await self._owned.delete(job)
            return ModelResolution(records)

        unresolved, later = unresolved[:MODELS_PER_JOB], unresolved[MODELS_PER_JOB:]
        render = partial(fetch_job, pool, unresolved, accelerators, pods)
        job = await self._owned.apply(self._choose_job(render(), render(takes_claim=True)))
        for other in jobs:
            if other.ref != job.ref or other.uid in self._outdated_jobs:
                await self._owned.delete(other)
        if (report := self._report(job)) and len(report.models) == len(unresolved):
            new = [_record(pool, *pair) for pair in zip(unresolved, report.models, strict=True)]
            if later:
                return await self.resolve(with_status(pool, models=[*new, *records]), accelerators, pods)
            return ModelResolution([*new, *records])
        if _has_ended(job):  # Its pod was removed, and the report with it.
            await self._owned.delete(job)
        sources = ", ".join(dict.fromkeys(model.source for model in unresolved))
        subject, job_pods = f"Job {job.ref.name}", self._pods(job)
        doing = "is fetching" if job_pods else "is about to fetch"
        fetching = ReadyCondition(Reason.FETCHING_MODELS, f"{subject} {doing} {sources}")
        if not job_pods and _made_no_pod(job):
            fields = f"involvedObject.uid={job.uid},reason=FailedCreate"
            events = [event async for event in self._scope.client.list(EVENT, job.ref.namespace, fields)]
            return ModelResolution(records, job_refusal(subject, events) or fetching, needs_polling=True)
        # Progress comes first, since the pod's status keeps an earlier try's error during the next.
        if _claim(pool) and (progress := await poll_download(job_pods, [it.source for it in unresolved])):
            message = f"{subject} is fetching {describe_progress(progress)}"
            return ModelResolution(
                records, ReadyCondition(Reason.FETCHING_MODELS, message), needs_polling=True
            )
        return ModelResolution(records, diagnose(subject, job_pods) or fetching)

    def _choose_job(self, plain: Object, taking: Object) -> Object:
        """The plain Job or, once that has found the claim empty, the one that takes ownership of it."""
        taking_ref = ObjectRef.of(taking)
        started = any(job.ref == taking_ref for job in self._scope.all(JOB))
        # Only the plain Job's finding counts, since an earlier Job may have looked at another claim.
        job = self._scope.cache.get(ObjectRef.of(plain))
        found_empty = job and any(_exited_with(pod, EmptyCacheError) for pod in self._pods(job))
        if taking == plain or not (started or found_empty):
            return plain
        # A kubelet may not change a volume's owner while another pod has it mounted.
        owners = (pod.controller for pod in self._scope.all(POD))
        suspend = any(owner.get("kind") == JOB.name and owner["name"] != taking_ref.name for owner in owners)
        return taking | {"spec": taking["spec"] | {"suspend": suspend}}

    def _pods(self, job: CachedObject) -> list[Object]:
        return [pod.body for pod in self._scope.all(POD) if pod.controller.get("uid") == job.uid]

    def _new_pod_lacks_model(self) -> bool:
        """Whether a gateway or a worker has not found its model. A pod counts once, so this cannot loop."""
        pods = (it for it in self._scope.all(POD) if it.controller.get("kind") != JOB.name)
        known = self._pods_without_model
        self._pods_without_model = {it.uid for it in pods if _exited_with(it.body, ModelNotFoundError)}
        return bool(self._pods_without_model - known)

    def _report(self, job: CachedObject) -> FetchReport | None:
        """Reads the container's termination message. An injected sidecar can keep the Job from finishing."""
        for pod in () if job.uid in self._outdated_jobs else self._pods(job):
            for container in pod.get("status", {}).get("containerStatuses", []):
                ended = container.get("state", {}).get("terminated", {})
                if container["name"] == FETCH_CONTAINER and ended.get("exitCode") == 0:
                    with suppress(ManifestError):
                        return FetchReport.from_json(ended.get("message", ""))
        return None


def unresolved_models(pool: InferencePool) -> list[ModelSource]:
    """The models and adapters that have no record, are not in the current claim, or await a new image."""
    claim = _claim(pool)
    return [
        model
        for model in (*pool.spec.models, *pool.spec.adapters())
        if not (record := record_for(model, pool.status.models))
        or claim not in (None, record.claim_name)
        or _awaits_new_image(pool, record)
    ]


def _awaits_new_image(pool: InferencePool, record: ModelStatus) -> bool:
    """A third-party server's command follows from the record, and a new image may find more in the files."""
    replacing = pool.status.image and pool.spec.image not in (None, pool.status.image, record.examined_by)
    return bool(replacing and DRIVERS[pool.spec.engine].http_server)


def records_to_keep(pool: InferencePool, *, ready: bool) -> list[ModelStatus]:
    """Earlier records stay until the pool is ready, so that undoing an edit goes back to the same commits."""
    current = [
        record.model_copy(update={"name": model.name, "requested_revision": model.revision})
        for model in (*pool.spec.models, *pool.spec.adapters())
        if (record := record_for(model, pool.status.models))
    ]
    taken = {(record.source, record.requested_revision) for record in current}
    earlier = [old for old in pool.status.models if (old.source, old.requested_revision) not in taken]
    return current if ready else current + earlier


def describe_progress(progress: DownloadProgress) -> str:
    """In whole percents, since each new text is a write of the status."""
    percent = 100 * progress.done_bytes // progress.total_bytes
    return f"{progress.source}: {percent}% of {format_bytes(progress.total_bytes)}"


def _has_sidecar_running(pod: Object) -> bool:
    """A native sidecar does not count, because the kubelet stops it."""
    containers = pod.get("status", {}).get("containerStatuses", ())
    return any(it["name"] != FETCH_CONTAINER and "terminated" not in it.get("state", {}) for it in containers)


def _exited_with(pod: Object, error: type[TercetError]) -> bool:
    """Whether the pod's main container or a fetcher exited with that error's code, now or the time before."""
    status = pod.get("status", {})
    return any(
        container.get(state, {}).get("terminated", {}).get("exitCode") == error.exit_code
        for container in (*status.get("initContainerStatuses", ()), *status.get("containerStatuses", ()))
        for state in ("state", "lastState")
        if container["name"] in (*names.ALL_ROLES, *FETCHERS)
    )


def _claim(pool: InferencePool) -> str | None:
    return pool.spec.model_cache.claim_name if pool.spec.model_cache else None


def _record(pool: InferencePool, model: ModelSource, found: FetchedModel) -> ModelStatus:
    """A model that is examined again keeps its sizes, so that its pods ask for no more memory than before."""
    known = record_for(model, pool.status.models)
    again = known and _awaits_new_image(pool, known)
    size = recorded_size(known) if again else found.size and ModelSize(*found.size, found.buffers)
    return ModelStatus(
        name=model.name,
        source=model.source,
        requested_revision=model.revision,
        revision=found.commit,
        claim_name=_claim(pool),
        examined_by=pool.spec.image or pool.status.image,
        task=found.task if found.task == "embed" else None,
        images=found.images,
        recurrent=found.recurrent,
        checkpoint=CheckpointStatus(**found.checkpoint.model_dump()) if found.checkpoint else None,
        convert_tokenizer=found.convert_tokenizer,
        adapter_rank=found.adapter_rank,
        weight_bytes=size and size.weight_bytes,
        kv_bytes_per_token=size and size.kv_bytes_per_token,
        max_context=size and size.max_context,
        **(size.buffers._asdict() if size and size.buffers else {}),
    )


def _made_no_pod(job: CachedObject) -> bool:
    """Whether Kubernetes has started the Job and yet created no pod for it."""
    status = job.body.get("status", {})
    return "startTime" in status and not (status.get("active") or status.get("succeeded"))


def _has_ended(job: CachedObject) -> bool:
    return any(
        condition["type"] in ("Complete", "Failed")
        and (datetime.now(UTC) - datetime.fromisoformat(condition["lastTransitionTime"])).total_seconds()
        > _LATE_POD_SECONDS
        for condition in job.body.get("status", {}).get("conditions") or []
    )
