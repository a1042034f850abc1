"""One pool's reconcile: resolve its models, render, apply, prune, report.

It looks only at how things are, never at what changed, so it can be run at any time and any number of times.
While new pods could not start, for want of a model, a Secret or a claim, the pool is held: its Deployments
exist and scale but replace no pod, and the gateways keep their settings. So the pods that it has go on
serving. Only `gateway.auth` is applied whatever else is wrong.
"""

import logging
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from http import HTTPStatus

import aiohttp

from tercet_core.engines.images import require_vendor_images
from tercet_core.engines.legacy import accelerator_for
from tercet_core.errors import ManifestError
from tercet_core.manifest import parse_accelerator, parse_pool
from tercet_core.resources.accelerator import AcceleratorClass, builtin_accelerators
from tercet_core.resources.pool import InferencePool
from tercet_core.settings.process import WORKER_ROLES
from tercet_operator.controller.config import OperatorConfig
from tercet_operator.controller.gateway_monitor import GatewayMonitor
from tercet_operator.controller.models import ModelResolution, ModelResolver, records_to_keep
from tercet_operator.controller.mutual_tls import MutualTlsManager
from tercet_operator.controller.owned import NameConflictError, OwnedObjects
from tercet_operator.controller.pool_secrets import PoolSecrets, managed_secrets
from tercet_operator.controller.references import ReferenceChecker
from tercet_operator.controller.rollout import Hold, Rollout, hold_for_transport, min_replicas
from tercet_operator.kube import names
from tercet_operator.kube.cache import CachedObject, InformerCache
from tercet_operator.kube.client import KubeApiError, KubeClient
from tercet_operator.kube.kinds import ACCELERATOR, DEPLOYMENT, ENDPOINT_SLICE, POD, SECRET, ObjectRef
from tercet_operator.kube.names import Role
from tercet_operator.render import Object, pod_specs, render_pool
from tercet_operator.render.auth import DesiredAuth
from tercet_operator.render.budgets import relax_budgets
from tercet_operator.render.defaults import apply_defaults, image_to_record
from tercet_operator.render.pod_version import pod_version
from tercet_operator.render.transports import PLAINTEXT, GatewaySupport, is_changing, secret_of, transports_of
from tercet_operator.status.conditions import encrypted_condition, tenants_valid_condition
from tercet_operator.status.diagnosis import current_template, diagnose, refusal
from tercet_operator.status.ready import (
    ConditionUpdate,
    ReadyCondition,
    Reason,
    ReplicaCounts,
    compute_ready,
    is_ready,
    recorded_ready,
)
from tercet_operator.status.writer import status_of, write_status

log = logging.getLogger(__name__)

Accelerators = Mapping[str, AcceleratorClass]


@dataclass(frozen=True)
class Result:
    succeeded: bool = True
    """If not, the cause may pass with no event that we would see, so the pool must be tried again."""
    again_after: float | None = None


@dataclass(frozen=True)
class _Applied:
    """How a pool stands once its objects have been applied."""

    pool: InferencePool
    """With the status that it is to have."""
    auth: DesiredAuth
    deployments: Mapping[Role, CachedObject]
    resolution: ModelResolution
    missing: ReadyCondition | None
    """Something that new pods need."""
    changing_transport: bool


class BlockedError(Exception):
    def __init__(self, reason: Reason, message: str) -> None:
        super().__init__(message)
        self.verdict = ReadyCondition(reason, message)


class PoolReconciler:
    """Lives as long as its pool. What it remembers only saves work, and may be lost."""

    def __init__(
        self,
        api: KubeClient,
        cache: InformerCache,
        session: aiohttp.ClientSession,
        config: OperatorConfig,
        pool: CachedObject,
    ) -> None:
        self.uid: str = pool.metadata["uid"]
        self._ref = pool.ref
        self._api = api
        self._cache = cache
        self._config = config
        self._children = OwnedObjects(api, cache, pool.ref, self.uid)
        self._models = ModelResolver(api, cache, self._children, pool.ref)
        self._needs = ReferenceChecker(api, cache, pool.ref.namespace)
        self._gateways = GatewayMonitor(api, cache, session, self._children, config, pool.ref)
        secrets = PoolSecrets(api, cache, pool.ref, config.look_again_seconds)
        self._credentials = MutualTlsManager(cache, secrets, self._children, pool.ref)
        self._rollout = Rollout(self._children, self._gateways)
        self._serving_since: dict[int, float] = {}

    async def reconcile(self, seen: CachedObject) -> Result:
        generation = seen.metadata["generation"]
        was_ready = is_ready(status_of(seen), generation)
        accelerators = self._accelerators()
        await self._gateways.poll()
        pool = None
        try:
            with _as_blocked(was_ready=was_ready):
                pool = parse_pool(seen.body)
                applied = await self._apply(pool, seen, accelerators, was_ready=was_ready)
        except BlockedError as blocked:
            return await self._report_blocked(seen, pool, blocked.verdict)
        except Exception as error:
            if not isinstance(error, KubeApiError):  # No bug may keep a withdrawn key working.
                await self._apply_only_auth(seen)
            raise

        verdict = self._judge(applied, accelerators, was_ready=was_ready)
        if not verdict.ready:
            self._serving_since.clear()
        elif not was_ready and (wait := self._time_to_settle(generation)) > 0:
            return Result(again_after=wait)
        plaintext = PLAINTEXT in self._credentials.running_transports()
        encrypted = encrypted_condition(
            applied.pool, changing=applied.changing_transport, plaintext_pods=plaintext
        )
        found = [encrypted, tenants_valid_condition(applied.pool, applied.auth)]
        await self._report(seen, applied.pool, verdict, applied.deployments, found)
        return Result(again_after=self._pause(applied))

    async def _apply(
        self, pool: InferencePool, seen: CachedObject, accelerators: Accelerators, *, was_ready: bool
    ) -> _Applied:
        auth = await self._credentials.auth(seen)
        pool, support = await self._with_transports(pool)
        objects = self._render(pool, accelerators)
        unusable = await self._credentials.fault(pool, auth)
        missing = unusable or await self._missing(pool, objects, was_ready=was_ready)
        if unusable or (missing and not was_ready):  # The fetch Job could not start either.
            resolution = ModelResolution(pool.status.models, waiting=missing)
        else:
            resolution = await self._models.resolve(pool, accelerators, pod_specs(objects))
        if resolution.records != pool.status.models:
            pool = _with_status(pool, models=resolution.records)
            objects = self._render(pool, accelerators)

        await self._credentials.ensure_membership(pool)
        live = [it.body for it in self._deployments()]
        objects = relax_budgets(objects, self._pods(*names.ALL_ROLES), live, datetime.now(UTC))
        hold = Hold.ALL if resolution.waiting else hold_for_transport(pool, support)
        deployments = self._by_role(await self._rollout.apply(pool, objects, hold, auth))
        return _Applied(pool, auth, deployments, resolution, missing, is_changing(pool, support))

    def _judge(self, applied: _Applied, accelerators: Accelerators, *, was_ready: bool) -> ReadyCondition:
        """First by the pods, and then by what else a request needs."""
        pool, auth, counts = applied.pool, applied.auth, _count(applied.deployments)
        verdict = applied.resolution.waiting or compute_ready(
            counts,
            self._routed_roles(),
            before=pool.status if was_ready else None,
            sleepers=[role for role in WORKER_ROLES if min_replicas(pool, role) == 0],
            cause=applied.missing or self._fault(pool, accelerators, applied.deployments),
        )
        if verdict.ready and auth.keys and not auth.keys.digests:
            verdict = ReadyCondition(Reason.NO_API_KEYS, f"the Secret {auth.secret} holds no valid key")
        elif verdict.ready and applied.changing_transport:
            verdict = ReadyCondition(Reason.ROLLING_OUT, "changing how the pods connect to each other")
        return self._gateways.confirm(verdict, counts, was_ready=was_ready)

    def _pause(self, applied: _Applied) -> float:
        """No watch shows a user's Secret or a gateway's connections, so every pool is looked at again."""
        if applied.changing_transport or self._gateways.in_doubt:
            return self._config.doubt_seconds
        unwatched = applied.missing is not None or applied.resolution.look_again
        return self._config.look_again_seconds if unwatched else self._config.check_seconds

    async def _with_transports(self, pool: InferencePool) -> tuple[InferencePool, GatewaySupport]:
        """The pool with the transports to render."""
        support = self._gateways.support(pool)
        staged = pod_version(pool) > 1 or self._gateways.any_reports
        # vLLM's pods get TLS from a sidecar, which an earlier release's image lacks.
        unproven = pool.spec.engine == "vllm" and pool.spec.image not in (None, self._config.image)
        transports = await self._credentials.next_transports(pool, support, staged=staged, unproven=unproven)
        return _with_status(pool, transports=transports), support

    def _render(self, pool: InferencePool, accelerators: Accelerators) -> list[Object]:
        _check_accelerators(pool, accelerators)
        return render_pool(
            apply_defaults(pool, accelerators), accelerators, self._config.image, self._config.pulling
        )

    async def _missing(
        self, pool: InferencePool, objects: list[Object], *, was_ready: bool
    ) -> ReadyCondition | None:
        """A pool that has all its pods is not worth the requests."""
        last = recorded_ready(pool.status)
        if was_ready and last and last.reason in (Reason.SERVING, Reason.SCALED_TO_ZERO):
            return None
        pods = pod_specs(objects)
        if pool.spec.prefill.replicas == 0:
            del pods["prefill"]
        ours = {ObjectRef.of(obj) for obj in objects}
        ours |= {ObjectRef(SECRET, self._ref.namespace, name) for name in managed_secrets(pool)}
        # A certificate that is wanted has been checked, and an outgoing one is not needed for long.
        certificates = filter(None, map(secret_of, transports_of(pool).gateways))
        ours |= {ObjectRef(SECRET, self._ref.namespace, name) for name in certificates}
        return await self._needs.missing(pods, ours)

    async def _report(
        self,
        seen: CachedObject,
        pool: InferencePool | None,
        verdict: ReadyCondition,
        deployments: Mapping[Role, CachedObject],
        found: Sequence[ConditionUpdate | None],
    ) -> None:
        if pool:
            image = image_to_record(pool, self._config.image, ready=verdict.ready)
            # Like a new image, the version that comes with it is recorded only once it serves.
            version = pool.status.pod_version if image == pool.status.image else pod_version(pool)
            models = records_to_keep(pool, ready=verdict.ready)
            pool = _with_status(pool, image=image, pod_version=version, models=models)
        recorded = pool.status if pool else status_of(seen)
        await write_status(self._api, seen, recorded, verdict, _count(deployments), [*filter(None, found)])

    async def _report_blocked(
        self, seen: CachedObject, pool: InferencePool | None, verdict: ReadyCondition
    ) -> Result:
        self._serving_since.clear()
        auth = await self._apply_only_auth(seen)
        found = tenants_valid_condition(pool, auth) if pool and auth else None
        await self._report(seen, pool, verdict, self._by_role(self._deployments()), [found])
        succeeded = verdict.reason not in (Reason.NAME_CONFLICT, Reason.APPLY_FAILED)
        return Result(succeeded, self._config.check_seconds if succeeded else None)

    async def _apply_only_auth(self, seen: CachedObject) -> DesiredAuth | None:
        """None if there are no gateways, or if the API server refuses this too."""
        if not self._gateways.started:
            return None
        try:
            auth = await self._credentials.auth(seen)
            await self._gateways.apply_auth(auth)
            await self._gateways.apply_keys(auth, None, optional=(status_of(seen).pod_version or 1) > 1)
        except KubeApiError as error:
            log.warning("cannot apply gateway.auth of %s, and will try again: %s", self._ref, error)
            return None
        return auth

    def _accelerators(self) -> Accelerators:
        accelerators = dict(builtin_accelerators())
        for seen in self._cache.all(ACCELERATOR):
            try:
                accelerators[seen.ref.name] = parse_accelerator(seen.body)
            except ManifestError as error:
                log.warning("AcceleratorClass %s cannot be used: %s", seen.ref.name, error)
                accelerators.pop(seen.ref.name, None)
        return accelerators

    def _by_role(self, children: list[CachedObject]) -> dict[Role, CachedObject]:
        deployments = {seen.ref.name: seen for seen in children if seen.ref.kind == DEPLOYMENT}
        by_role = {role: deployments.get(names.child_name(self._ref.name, role)) for role in names.ALL_ROLES}
        return {role: seen for role, seen in by_role.items() if seen}

    def _fault(
        self, pool: InferencePool, accelerators: Accelerators, deployments: Mapping[Role, CachedObject]
    ) -> ReadyCondition | None:
        for role, deployment in deployments.items():
            if ReplicaCounts.of(deployment.body).stale and not is_ready(
                pool.status, pool.metadata.generation or 0
            ):
                continue  # These pods may be the ones that the last edit puts right.
            accelerator = None if role == "gateway" else accelerator_for(pool, role, accelerators)
            pods, template = self._pods(role), current_template(deployment.body)
            if fault := refusal(role, deployment.body) or diagnose(role, pods, accelerator, template):
                return fault
        return None

    def _deployments(self) -> list[CachedObject]:
        return [seen for seen in self._cache.of_pool(self._ref, DEPLOYMENT) if self._children.owns(seen)]

    def _pods(self, *roles: Role) -> list[Object]:
        pods = self._cache.of_pool(self._ref, POD)
        return [pod.body for pod in pods if pod.metadata["labels"].get(names.ROLE_LABEL) in roles]

    def _routed_roles(self) -> set[str]:
        return {
            seen.metadata["labels"].get(names.ROLE_LABEL, "")
            for seen in self._cache.of_pool(self._ref, ENDPOINT_SLICE)
            if any(
                endpoint.get("conditions", {}).get("ready") for endpoint in seen.body.get("endpoints") or []
            )
        }

    def _time_to_settle(self, generation: int) -> float:
        """Nothing reports when nodes have routes to new pods, or gateways have read new settings."""
        now = time.monotonic()
        self._serving_since = {generation: self._serving_since.get(generation, now)}
        return self._serving_since[generation] + self._config.settle_seconds - now


@contextmanager
def _as_blocked(*, was_ready: bool) -> Iterator[None]:
    """Turns the errors that belong in the pool's status into a BlockedError."""
    try:
        yield
    except ManifestError as error:
        raise BlockedError(Reason.INVALID_SPEC, str(error)) from None
    except NameConflictError as error:
        raise BlockedError(Reason.NAME_CONFLICT, str(error)) from None
    except KubeApiError as error:
        # A lost race says nothing about the pool, and pods go on serving while the API server falters.
        if error.code == HTTPStatus.CONFLICT or (was_ready and not error.refused):
            raise
        raise BlockedError(Reason.APPLY_FAILED, str(error)) from None


def _check_accelerators(pool: InferencePool, accelerators: Accelerators) -> None:
    try:
        for role in pool.spec.scalable():
            accelerator_for(pool, role, accelerators)
    except ManifestError as error:
        raise BlockedError(Reason.UNKNOWN_ACCELERATOR, str(error)) from None
    try:
        require_vendor_images(pool, accelerators)
    except ManifestError as error:
        raise BlockedError(Reason.VENDOR_IMAGE_NEEDED, str(error)) from None


def _with_status(pool: InferencePool, **fields: object) -> InferencePool:
    return pool.model_copy(update={"status": pool.status.model_copy(update=fields)})


def _count(deployments: Mapping[Role, CachedObject]) -> dict[Role, ReplicaCounts]:
    return {role: ReplicaCounts.of(seen.body) for role, seen in deployments.items()}
