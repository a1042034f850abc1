"""Resolve each of a pool's models once, through a Job, and remember the answer in the pool's status.

The status is the record. The Job is wanted only while that lacks something, so a finished one is never run
again, and is kept only for its log.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime

from tercet_core.engines.legacy import OWN_BACKENDS, accelerator_for
from tercet_core.errors import EmptyCacheError, ManifestError, ModelNotFoundError, TercetError
from tercet_core.models.fetch import FetchedModel, FetchReport, FetchSettings
from tercet_core.resources.accelerator import AcceleratorClass
from tercet_core.resources.pool import InferencePool, ModelSpec
from tercet_core.resources.status import ModelStatus
from tercet_core.settings.process import WORKER_ROLES, ModelSettings
from tercet_operator.controller.owned import OwnedObjects
from tercet_operator.kube.cache import CachedObject, InformerCache
from tercet_operator.kube.client import KubeClient
from tercet_operator.kube.kinds import EVENT, JOB, POD, ObjectRef
from tercet_operator.kube.names import ALL_ROLES, Role
from tercet_operator.render import Object
from tercet_operator.render.defaults import pinned, record_for
from tercet_operator.render.fetch import CONTAINER, fetch_job
from tercet_operator.status.diagnosis import diagnose, job_refusal
from tercet_operator.status.ready import ReadyCondition, Reason

_LATE_POD_SECONDS = 30
"""For how long after a Job has finished its pod may still be on its way to the cache."""


@dataclass(frozen=True)
class ModelResolution:
    records: list[ModelStatus]
    waiting: ReadyCondition | None = None
    """Why some model is not in `records`, or not in the claim, yet."""
    look_again: bool = False
    """Whether that may change with no event that a watch would show."""


class ModelResolver:
    def __init__(
        self, api: KubeClient, cache: InformerCache, children: OwnedObjects, pool: ObjectRef
    ) -> None:
        self._api = api
        self._cache = cache
        self._children = children
        self._pool = pool
        self._complained: set[str] = set()
        self._outdated_jobs: set[str] = set()

    async def resolve(
        self, pool: InferencePool, accelerators: Mapping[str, AcceleratorClass], pods: Mapping[Role, Object]
    ) -> ModelResolution:
        """`pods` has each role's rendered pod spec."""
        jobs = self._cache.of_pool(self._pool, JOB)
        if self._has_new_complaint() and _claim(pool) and not unresolved_models(pool):
            # Files have gone from the claim, which only the Job may fill. The commits stay as they are.
            self._outdated_jobs = {job.metadata["uid"] for job in jobs}
            emptied = [record.model_copy(update={"claim_name": None}) for record in pool.status.models]
            pool = pool.model_copy(update={"status": pool.status.model_copy(update={"models": emptied})})
        records, lacking = pool.status.models, unresolved_models(pool)
        if not lacking:
            for job in jobs:
                if not self._report(job):
                    await self._children.delete(job)
            return ModelResolution(records)

        wanted = fetch_job_for(pool, lacking, accelerators, pods)
        taking = fetch_job_for(pool, lacking, accelerators, pods, takes_claim=True)
        if taking != wanted and any(
            it.ref == ObjectRef.of(taking) or self._found_empty_cache(it, wanted) for it in jobs
        ):
            # A kubelet may leave a volume's owner alone while another pod has it mounted.
            wanted = taking | {
                "spec": taking["spec"] | {"suspend": self._has_other_pods(ObjectRef.of(taking))}
            }
        job = await self._children.apply(wanted)
        for other in jobs:
            if other.ref != job.ref or other.metadata["uid"] in self._outdated_jobs:
                await self._children.delete(other)
        if (report := self._report(job)) and len(report.models) == len(lacking):
            new = [_record(pool, *pair) for pair in zip(lacking, report.models, strict=True)]
            return ModelResolution([*new, *records])
        if _has_ended(job):  # Its pod was removed, and the answer with it.
            await self._children.delete(job)
        sources = ", ".join(dict.fromkeys(model.source for model in lacking))
        subject, job_pods = f"Job {job.ref.name}", self._pods(job)
        doing = "is fetching" if job_pods else "is about to fetch"
        fetching = ReadyCondition(Reason.FETCHING_MODELS, f"{subject} {doing} {sources}")
        if not job_pods and _made_no_pod(job):
            refused = job_refusal(subject, await self._failures(job))
            return ModelResolution(records, refused or fetching, look_again=True)
        return ModelResolution(records, diagnose(subject, job_pods) or fetching)

    async def _failures(self, job: CachedObject) -> list[Object]:
        fields = f"involvedObject.uid={job.metadata['uid']},reason=FailedCreate"
        return [event async for event in self._api.list(EVENT, job.ref.namespace, fields)]

    def _pods(self, job: CachedObject) -> list[Object]:
        pods = self._cache.of_pool(self._pool, POD)
        return [pod.body for pod in pods if pod.controller.get("uid") == job.metadata["uid"]]

    def _found_empty_cache(self, job: CachedObject, wanted: Object) -> bool:
        """Only the wanted Job counts: an earlier one may have looked at another claim."""
        return job.ref == ObjectRef.of(wanted) and any(
            _exited_with(pod, EmptyCacheError) for pod in self._pods(job)
        )

    def _has_new_complaint(self) -> bool:
        """Whether a gateway or a worker has not found its model. A pod counts once, so this cannot loop."""
        roles = (it for it in self._cache.of_pool(self._pool, POD) if it.controller.get("kind") != JOB.name)
        known = self._complained
        self._complained = {it.metadata["uid"] for it in roles if _exited_with(it.body, ModelNotFoundError)}
        return bool(self._complained - known)

    def _has_other_pods(self, job: ObjectRef) -> bool:
        """Whether a pod of another fetch Job is still there."""
        owners = (pod.controller for pod in self._cache.of_pool(self._pool, POD))
        return any(owner.get("kind") == JOB.name and owner["name"] != job.name for owner in owners)

    def _containers(self, job: CachedObject) -> list[Object]:
        statuses = (
            it for pod in self._pods(job) for it in pod.get("status", {}).get("containerStatuses", [])
        )
        return [container for container in statuses if container["name"] == CONTAINER]

    def _report(self, job: CachedObject) -> FetchReport | None:
        """From the container, because an injected sidecar can keep the Job itself from finishing."""
        for container in () if job.metadata["uid"] in self._outdated_jobs else self._containers(job):
            if (ended := container.get("state", {}).get("terminated", {})).get("exitCode") == 0:
                with suppress(ManifestError):
                    return FetchReport.from_json(ended.get("message", ""))
        return None


def unresolved_models(pool: InferencePool) -> list[ModelSpec]:
    """The models with no record, and those that the pool's present claim has not been filled with."""
    claim = _claim(pool)
    return [
        model
        for model in pool.spec.models
        if not (record := record_for(model, pool.status.models)) or claim not in (None, record.claim_name)
    ]


def records_to_keep(pool: InferencePool, *, ready: bool) -> list[ModelStatus]:
    """Earlier records stay until the pool is ready, so that undoing an edit goes back to the same commits."""
    current = [
        record.model_copy(update={"name": model.name, "requested_revision": model.revision})
        for model in pool.spec.models
        if (record := record_for(model, pool.status.models))
    ]
    taken = {(record.source, record.requested_revision) for record in current}
    earlier = [old for old in pool.status.models if (old.source, old.requested_revision) not in taken]
    return current if ready else current + earlier


def _exited_with(pod: Object, error: type[TercetError]) -> bool:
    """Whether the role's container did, in its present run or the one before."""
    return any(
        container.get(state, {}).get("terminated", {}).get("exitCode") == error.exit_code
        for container in pod.get("status", {}).get("containerStatuses", [])
        for state in ("state", "lastState")
        if container["name"] in ALL_ROLES
    )


def _claim(pool: InferencePool) -> str | None:
    return pool.spec.model_cache.claim_name if pool.spec.model_cache else None


def fetch_job_for(
    pool: InferencePool,
    models: Sequence[ModelSpec],
    accelerators: Mapping[str, AcceleratorClass],
    pods: Mapping[Role, Object],
    *,
    takes_claim: bool = False,
) -> Object:
    classes = {role: accelerator_for(pool, role, accelerators).spec.scheduling for role in WORKER_ROLES}
    wanted = [pinned(model, record_for(model, pool.status.models)) for model in models]
    settings = FetchSettings(
        models=tuple(ModelSettings(name=m.name, source=m.source, revision=m.revision) for m in wanted),
        weights=_claim(pool) is not None,
        any_family=pool.spec.engine == "vllm" or classes["decode"].backend not in OWN_BACKENDS,
    )
    try:
        return fetch_job(pool, pods, classes["decode"].node_selector, settings, takes_claim=takes_claim)
    except (AttributeError, TypeError):
        raise ManifestError("spec.decode.podTemplate: a field has a type that a pod cannot have") from None


def _record(pool: InferencePool, model: ModelSpec, found: FetchedModel) -> ModelStatus:
    return ModelStatus(
        name=model.name,
        source=model.source,
        requested_revision=model.revision,
        revision=found.commit,
        claim_name=_claim(pool),
        **(found.size._asdict() if found.size else {}),
    )


def _made_no_pod(job: CachedObject) -> bool:
    """Although Kubernetes has started it."""
    status = job.body.get("status", {})
    return "startTime" in status and not (status.get("active") or status.get("succeeded"))


def _has_ended(job: CachedObject) -> bool:
    return any(
        condition["type"] in ("Complete", "Failed")
        and (datetime.now(UTC) - datetime.fromisoformat(condition["lastTransitionTime"])).total_seconds()
        > _LATE_POD_SECONDS
        for condition in job.body.get("status", {}).get("conditions") or []
    )
