"""One pool's reconcile: resolve its models, render, apply, prune, and write the status.

A reconcile reads only the current state, never what changed, so it can run at any time and any number of
times. While new pods could not start, for lack of a model, a Secret or a claim, the pool is held: its
workloads exist and scale but replace no pod, and the gateways keep their settings. So its running pods go
on serving. Only `gateway.auth` is applied whatever else is wrong.
"""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import aiohttp

from tercet_core.manifest import parse_pool
from tercet_core.resources.accelerator import Accelerators
from tercet_core.resources.pool import InferencePool
from tercet_operator.controller.api_keys import ApiKeyManager
from tercet_operator.controller.config import OperatorConfig
from tercet_operator.controller.failures import check_accelerators, cluster_accelerators, failure_condition
from tercet_operator.controller.gateway_monitor import GatewayMonitor
from tercet_operator.controller.models import ModelResolution, ModelResolver, records_to_keep
from tercet_operator.controller.mutual_tls import MutualTlsManager
from tercet_operator.controller.owned import OwnedObjects
from tercet_operator.controller.readiness import AppliedPool, cached_counts, check_readiness, replica_counts
from tercet_operator.controller.references import ReferenceChecker
from tercet_operator.controller.rollout import Hold, Rollout, hold_for_transport
from tercet_operator.kube.cache import CachedObject
from tercet_operator.kube.client import KubeApiError
from tercet_operator.kube.kinds import Object
from tercet_operator.kube.scope import PoolScope
from tercet_operator.render.defaults import apply_defaults, image_to_record
from tercet_operator.render.pod_version import pod_version
from tercet_operator.render.pool import pod_specs, render_pool
from tercet_operator.render.transports import PLAINTEXT, is_changing
from tercet_operator.status.conditions import (
    ConditionUpdate,
    encrypted_condition,
    pod_network_condition,
    tenants_valid_condition,
)
from tercet_operator.status.model_findings import with_findings
from tercet_operator.status.ready import ReadyCondition, Reason, ReplicaCounts, is_ready
from tercet_operator.status.writer import status_of, with_status, write_status


@dataclass(frozen=True)
class Result:
    """The result of a reconcile, which tells the controller when to run the next one."""

    succeeded: bool = True
    """False retries with back-off, since the cause may pass without a watch event."""
    requeue_after: float | None = None


class PoolReconciler:
    """The reconciler of one pool. It lives as long as the pool, and all its state may be lost safely."""

    def __init__(self, scope: PoolScope, session: aiohttp.ClientSession, config: OperatorConfig) -> None:
        self.scope = scope
        self._config = config
        owned = OwnedObjects(scope)
        self._gateways = GatewayMonitor(scope, session, config)
        self._api_keys = ApiKeyManager(owned, self._gateways, config)
        self._tls = MutualTlsManager(owned, self._gateways, config)
        self._models = ModelResolver(owned)
        self._references = ReferenceChecker(scope)
        self._rollout = Rollout(owned, self._api_keys, self._gateways)
        self._ready_since: dict[int, float] = {}
        """Since when the current generation has looked ready."""

    async def reconcile(self, cached: CachedObject) -> Result:
        generation = cached.metadata["generation"]
        was_ready = is_ready(status_of(cached), generation)
        accelerators = cluster_accelerators(self.scope.cache)
        await self._gateways.poll()
        pool = None
        try:
            pool = parse_pool(cached.body)
            applied = await self._apply(pool, cached, accelerators, was_ready=was_ready)
        except Exception as error:
            if failed := failure_condition(error, was_ready=was_ready):
                return await self._report_failure(cached, pool, failed)
            if not isinstance(error, KubeApiError):  # No bug may keep a withdrawn key working.
                await self._api_keys.apply_alone(cached)
            raise

        counts = replica_counts(applied.workloads)
        ready = check_readiness(self.scope, applied, accelerators, was_ready=was_ready)
        ready = self._gateways.check_connections(ready, counts, was_ready=was_ready)
        if not ready.ready:
            self._ready_since.clear()
        elif not was_ready and (wait := self._seconds_until_ready(generation)) > 0:
            return Result(requeue_after=wait)
        plaintext = PLAINTEXT in self._tls.running_transports()
        others = [
            encrypted_condition(applied.pool, changing=applied.changing_transport, plaintext_pods=plaintext),
            tenants_valid_condition(applied.pool, applied.auth),
            pod_network_condition(applied.pool),
        ]
        await self._write_status(cached, applied.pool, ready, counts, others)
        return Result(requeue_after=self._poll_interval(applied))

    async def _apply(
        self, pool: InferencePool, cached: CachedObject, accelerators: Accelerators, *, was_ready: bool
    ) -> AppliedPool:
        auth = await self._api_keys.load(cached)
        support = self._gateways.transport_support(pool)
        pool = with_status(pool, transports=await self._tls.next_transports(pool, support))
        objects = self._render(pool, accelerators)

        # Running pods depend on the keys and the certificate too. Only new pods need the other references.
        bad_secret = self._api_keys.missing_secret(auth) or await self._tls.certificate_fault(pool)
        missing = bad_secret or await self._references.first_missing(pool, objects, was_ready=was_ready)
        if bad_secret or (missing and not was_ready):  # Hold the pool, and start no fetch Job.
            resolution = ModelResolution(pool.status.models, waiting=missing)
        else:
            resolution = await self._models.resolve(pool, accelerators, pod_specs(objects))
        if resolution.records != pool.status.models:
            pool = with_status(pool, models=resolution.records)
            objects = self._render(pool, accelerators)

        await self._tls.ensure_secrets(pool)
        hold = Hold.ALL if resolution.waiting else hold_for_transport(pool, support)
        workloads = await self._rollout.apply(pool, objects, hold, auth)
        return AppliedPool(pool, auth, workloads, resolution, missing, is_changing(pool, support))

    def _render(self, pool: InferencePool, accelerators: Accelerators) -> list[Object]:
        check_accelerators(pool, accelerators)
        complete = apply_defaults(pool, accelerators)
        return render_pool(complete, accelerators, self._config.image, self._config.image_pull)

    async def _report_failure(
        self, cached: CachedObject, pool: InferencePool | None, failed: ReadyCondition
    ) -> Result:
        self._ready_since.clear()
        auth = await self._api_keys.apply_alone(cached)
        tenants = tenants_valid_condition(pool, auth) if pool and auth else None
        await self._write_status(cached, pool, failed, cached_counts(self.scope), [tenants])
        if failed.reason in (Reason.NAME_CONFLICT, Reason.APPLY_FAILED):
            return Result(succeeded=False)
        return Result(requeue_after=self._config.poll_seconds)

    async def _write_status(
        self,
        cached: CachedObject,
        pool: InferencePool | None,
        ready: ReadyCondition,
        counts: Mapping[str, ReplicaCounts],
        others: Sequence[ConditionUpdate | None],
    ) -> None:
        """`pool` is None if the spec could not be parsed."""
        if pool:
            image = image_to_record(pool, self._config.image, ready=ready.ready)
            # Like a new image, the pod version that comes with it is recorded only once it serves.
            version = pool.status.pod_version if image == pool.status.image else pod_version(pool)
            kept = records_to_keep(pool, ready=ready.ready)
            models = with_findings(kept, status_of(cached).models, self._gateways.pods)
            pool = with_status(pool, image=image, pod_version=version, models=models)
        recorded = pool.status if pool else status_of(cached)
        await write_status(self.scope.client, cached, recorded, ready, counts, [*filter(None, others)])

    def _seconds_until_ready(self, generation: int) -> float:
        """Nothing reports when nodes have routes to new pods, or when gateways have read new settings."""
        now = time.monotonic()
        self._ready_since = {generation: self._ready_since.get(generation, now)}
        return self._ready_since[generation] + self._config.min_ready_seconds - now

    def _poll_interval(self, applied: AppliedPool) -> float:
        """No watch shows a user's Secret or a gateway's connections, so every pool is requeued."""
        if applied.changing_transport or self._gateways.in_grace_period:
            return self._config.fast_poll_seconds
        unwatched = applied.missing is not None or applied.resolution.needs_polling
        return self._config.missing_poll_seconds if unwatched else self._config.poll_seconds
