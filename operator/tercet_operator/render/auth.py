"""Writes `gateway.auth` into a gateway's existing ConfigMap and Deployment, apart from the rest of the spec.

A pool that is held or invalid keeps its pods and settings, but a withdrawn key must still stop working.
"""

import copy
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, Self

from tercet_core.errors import ManifestError
from tercet_core.resources.pod_template import combine
from tercet_core.resources.pool import AuthSpec
from tercet_core.runtime.api_keys import ApiKeys
from tercet_core.settings.process import GatewaySettings
from tercet_operator.kube.kinds import Object
from tercet_operator.render.gateway import KEYS_DIR, KEYS_VOLUME, SETTINGS_FILE, keys_secret, mount_keys
from tercet_operator.render.pod_version import PodFeatures

_NO_KEYS = Path("/dev/null")
"""An empty file of keys that every pod has."""
_OWN_METADATA = ("name", "namespace", "labels", "ownerReferences")


class DesiredAuth(NamedTuple):
    """A pool's `gateway.auth`, which can be read even if the rest of its spec cannot."""

    spec: AuthSpec
    secret: str | None
    """The Secret with the keys. None if there are no keys, or if `podTemplate` mounts them from elsewhere."""
    keys: ApiKeys | None = None
    """What that Secret holds, once it has been read and found."""
    version: str = ""
    """The Secret's `resourceVersion`."""
    subsets: frozenset[str] = frozenset()
    """The other Secrets that gateways have mounted, and whose keys are all still valid."""

    @property
    def is_missing(self) -> bool:
        return self.secret is not None and self.keys is None

    @classmethod
    def of(cls, pool: Object) -> Self:
        spec = pool.get("spec", {})
        gateway = spec.get("gateway") or {}
        auth = AuthSpec.model_validate(gateway.get("auth") or {})
        match combine(spec.get("podTemplate") or {}, gateway.get("podTemplate") or {}):
            case {"spec": {"volumes": list(volumes)}}:
                if any(isinstance(it, dict) and it.get("name") == KEYS_VOLUME for it in volumes):
                    return cls(auth, None)
        return cls(auth, keys_secret(pool["metadata"]["name"], auth))


def settings_with_auth(config_map: Object, auth: AuthSpec, *, refuse_all: bool) -> Object:
    """The ConfigMap to apply. With `refuse_all`, no key is valid, whatever a pod has mounted."""
    data = dict(config_map.get("data") or {})
    keys_dir = None if auth.mode == "none" else _NO_KEYS if refuse_all else KEYS_DIR
    with suppress(KeyError, ManifestError):  # Someone has damaged it, and gateways do not read it either.
        settings = GatewaySettings.from_json(data[SETTINGS_FILE.name])
        header = {"tenant_header": auth.tenant_header, "header_in_metrics": auth.header_in_metrics}
        data[SETTINGS_FILE.name] = settings.model_copy(update={"keys_dir": keys_dir, **header}).to_json()
    return _to_apply(config_map, data=data)


def deployment_with_keys(
    deployment: Object, secret: str | None, replicas: int | None, features: PodFeatures
) -> Object:
    """The live Deployment as an object to apply, with that keys' Secret and those replicas unless None."""
    spec = {field: value for field, value in copy.deepcopy(deployment["spec"]).items() if field != "replicas"}
    if replicas is not None:
        spec["replicas"] = replicas
    if secret:
        mount_keys(spec["template"]["spec"], secret, features)
    return _to_apply(deployment, spec=spec)


def _to_apply(obj: Object, **content: object) -> Object:
    metadata = {field: value for field, value in obj["metadata"].items() if field in _OWN_METADATA}
    return {"apiVersion": obj["apiVersion"], "kind": obj["kind"], "metadata": metadata, **content}
