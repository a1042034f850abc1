"""Keeps the API keys of a pool's gateways current, even while the rest of the pool is held or invalid."""

import logging

from tercet_core.resources.base import GROUP
from tercet_core.runtime.api_keys import DEFAULT_TENANT, ApiKeys
from tercet_operator.controller.config import OperatorConfig
from tercet_operator.controller.gateway_monitor import GatewayMonitor
from tercet_operator.controller.owned import OwnedObjects
from tercet_operator.controller.pool_secrets import SecretReader, decode_data, ensure_token
from tercet_operator.kube import names
from tercet_operator.kube.cache import CachedObject
from tercet_operator.kube.client import KubeApiError
from tercet_operator.kube.kinds import CONFIG_MAP, DEPLOYMENT, POD, POOL, SECRET, Object
from tercet_operator.render.auth import DesiredAuth, deployment_with_keys, settings_with_auth
from tercet_operator.render.gateway import KEYS_VOLUME
from tercet_operator.render.pod_version import PodFeatures, features_of_version
from tercet_operator.status.ready import ReadyCondition, Reason
from tercet_operator.status.writer import status_of

log = logging.getLogger(__name__)

SETTINGS_ANNOTATION = f"{GROUP}/settings-version"
_INSTANCE_LABEL = "app.kubernetes.io/instance"
"""Argo CD may take an object with this label and no owner for its own, and prune it."""


class ApiKeyManager:
    """Reads one pool's API keys, and applies `gateway.auth` to its gateways' ConfigMap and Deployment."""

    def __init__(self, owned: OwnedObjects, gateways: GatewayMonitor, config: OperatorConfig) -> None:
        self._scope, self._owned, self._gateways = owned.scope, owned, gateways
        poll = config.missing_poll_seconds
        self._keys = SecretReader(self._scope, poll, lambda secret: ApiKeys.parse(decode_data(secret)))

    async def load(self, pool: CachedObject) -> DesiredAuth:
        """Reads `gateway.auth` and its keys. It first creates the pool's own Secret, if it uses that."""
        auth, own = DesiredAuth.of(pool.body), names.keys_secret_name(pool.ref.name)
        await self._disown(own)
        if auth.spec.mode == "apiKey" and not auth.spec.secret_name:
            # The Secret gets no owner, so that users' keys outlive the pool.
            labels = names.labels(pool.ref.name, "gateway")
            del labels[_INSTANCE_LABEL]
            metadata = {"name": own, "namespace": pool.ref.namespace, "labels": labels}
            await ensure_token(self._scope, metadata, DEFAULT_TENANT, "sk")
        found = await self._keys.read(auth.secret) if auth.secret else None
        if not found:
            return auth
        mounted = {pod.mounted_secrets.get(KEYS_VOLUME) for pod in self._scope.all(POD)}
        others = {name: await self._keys.read(name) for name in mounted if name and name != auth.secret}
        subsets = frozenset(name for name, it in others.items() if it and found.value.includes(it.value))
        return auth._replace(keys=found.value, version=found.version, subsets=subsets)

    def missing_secret(self, auth: DesiredAuth) -> ReadyCondition | None:
        if not (auth.secret and auth.is_missing):
            return None
        secret = self._scope.ref_to(SECRET, auth.secret)
        return ReadyCondition(Reason.MISSING_SECRET, f"gateway needs the {secret}, which does not exist")

    async def apply_alone(self, pool: CachedObject) -> DesiredAuth | None:
        """Applies only `gateway.auth`. None if there are no gateways, or the API server refuses this too."""
        if not self._gateways.started:
            return None
        try:
            auth = await self.load(pool)
            await self.update_settings(auth)
            await self.update_deployment(auth, None, features_of_version(status_of(pool).pod_version))
        except KubeApiError as error:
            log.warning("cannot apply gateway.auth of %s, and will try again: %s", self._scope.ref, error)
            return None
        return auth

    async def apply_settings(self, rendered: Object, auth: DesiredAuth) -> CachedObject:
        """Applies the whole rendered ConfigMap, with `auth` in it."""
        settings = await self._owned.apply(self._with_auth(rendered, auth))
        await self._refresh_mounts(settings, auth)
        return settings

    async def update_settings(self, auth: DesiredAuth) -> CachedObject | None:
        """Changes only `auth` in the existing ConfigMap. None if the pool has none."""
        if not (settings := self._scope.child(CONFIG_MAP, "gateway")):
            return None
        if (changed := self._with_auth(settings.body, auth))["data"] != settings.body.get("data", {}):
            settings = await self._owned.apply(changed)
        await self._refresh_mounts(settings, auth)
        return settings

    async def update_deployment(
        self, auth: DesiredAuth, replicas: int | None, features: PodFeatures
    ) -> CachedObject | None:
        """Changes only the keys' volume and the replicas in the Deployment. None if the pool has none."""
        if not (cached := self._scope.child(DEPLOYMENT, "gateway")):
            return None
        has_keys = auth.secret in (None, cached.mounted_secrets.get(KEYS_VOLUME))
        if has_keys and replicas in (None, cached.body["spec"]["replicas"]):
            return cached
        if not (live := await self._scope.client.get(cached.ref)):
            return None
        secret = None if has_keys else auth.secret
        return await self._owned.apply(deployment_with_keys(live, secret, replicas, features))

    async def _disown(self, name: str) -> None:
        """Removes the pool's owner reference from the Secret, where an earlier operator put one."""
        secret = self._scope.get(SECRET, name)
        pool = {"apiVersion": POOL.api_version, "kind": POOL.name, "name": self._scope.ref.name}
        if secret and pool.items() <= secret.controller.items():
            others = [owner for owner in secret.metadata["ownerReferences"] if owner != secret.controller]
            change = {"ownerReferences": others, "labels": {_INSTANCE_LABEL: None}}
            version = {"resourceVersion": secret.metadata["resourceVersion"]}
            await self._scope.client.merge(secret.ref, {"metadata": change | version})

    def _with_auth(self, config_map: Object, auth: DesiredAuth) -> Object:
        """Refuses all keys while pods may still have those of a deleted or replaced Secret."""
        refuse_all = self._gateways.has_overdue_keys(auth) or auth.is_missing
        return settings_with_auth(config_map, auth.spec, refuse_all=refuse_all)

    async def _refresh_mounts(self, settings: CachedObject, auth: DesiredAuth) -> None:
        version = f"{settings.metadata['resourceVersion']}.{auth.version}"
        pods = (self._scope.cache.get(it.pod.ref) for it in self._gateways.pods)
        await self._owned.refresh_mounts(filter(None, pods), SETTINGS_ANNOTATION, version)
