"""Renders a replica of several pods: its StatefulSet, and the objects through which its pods meet.

A StatefulSet's pods are never updated in place, since they work only together. Its name has the digest of
what it runs, so another template gives another StatefulSet. `controller/replicas.py` decides which exist.
"""

import json

from tercet_core.engines.driver import LEADER_VARIABLE, RANK_VARIABLE
from tercet_core.engines.group import WorkerGroup, worker_groups
from tercet_core.errors import FieldError, FieldPath
from tercet_core.resources.pool import InferencePool
from tercet_core.resources.topology import TopologySpec
from tercet_operator.kube import names
from tercet_operator.kube.cache import digest
from tercet_operator.kube.kinds import STATEFUL_SET, Object
from tercet_operator.render import budgets
from tercet_operator.render.network import peers_policies
from tercet_operator.render.patch import patch_template
from tercet_operator.render.workloads import SURGE_ANNOTATION, Workload, owned_object

_KUEUE = "kueue.x-k8s.io/"
_KUEUE_LEVELS = tuple(f"{_KUEUE}podset-{it}-topology" for it in ("required", "preferred", "unconstrained"))
_REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
_OWN_NAME = "\0"
"""Stands for the replica's name until the digest, which is part of that name, is known."""


def replica_variables(pool: InferencePool, group: str) -> list[Object]:
    """What tells a pod its place in its replica. They are the same in every replica's template."""
    service = names.host(names.peers_name(pool.metadata.name, group), pool.metadata.namespace)
    labels = {RANK_VARIABLE: names.POD_INDEX_LABEL, "TERCET_REPLICA": names.REPLICA_LABEL}
    return [
        *(
            {"name": name, "valueFrom": {"fieldRef": {"fieldPath": f"metadata.labels['{label}']"}}}
            for name, label in labels.items()
        ),
        {"name": LEADER_VARIABLE, "value": f"$(TERCET_REPLICA)-0.{service}"},
    ]


def stateful_set(workload: Workload, group: WorkerGroup, template: Object, *, surge: bool) -> Object:
    """The group's first replica. `renamed` gives the others."""
    pool, path = workload.pool.metadata.name, (*workload.path, "podTemplate")
    own = names.selector(pool, group.name) | {names.REPLICA_LABEL: _OWN_NAME}
    template = patch_template(template, {"metadata": {"labels": own}}, path)
    template = _with_topology(template, group.spec.topology or TopologySpec(), path)
    # Kueue admits a StatefulSet's pods together if the StatefulSet itself names the queue.
    labels = template["metadata"]["labels"]
    queue = {key: labels.pop(key) for key in list(labels) if str(key).startswith(_KUEUE)}
    spec = {
        "replicas": group.spec.nodes,
        "serviceName": names.peers_name(pool, group.name),
        "podManagementPolicy": "Parallel",
        "updateStrategy": {"type": "OnDelete"},
        "selector": {"matchLabels": own},
        "template": template,
    }
    obj = owned_object(workload.pool, group.name, "apps/v1", STATEFUL_SET.name, _OWN_NAME, spec=spec)
    obj["metadata"]["labels"] |= queue
    obj["metadata"]["annotations"] = {SURGE_ANNOTATION: json.dumps(surge)}
    return renamed(obj, names.replica_name(names.revision_name(pool, group.name, digest([spec, queue])), 0))


def renamed(replica: Object, name: str) -> Object:
    """A replica's StatefulSet under another name, which its labels and affinities then have too."""
    old, new = json.dumps(replica["metadata"]["name"]), json.dumps(name)
    copy: Object = json.loads(json.dumps(replica).replace(old, new))
    return copy


def with_every_replica(pool: InferencePool, objects: list[Object]) -> list[Object]:
    """What `render_pool` returned, with as many StatefulSets as a new pool gets, and budgets for those."""
    groups = {group.name: group for group in worker_groups(pool.spec) if group.spec.nodes > 1}
    result = []
    for obj in objects:
        group = groups.get(names.workload_of(obj))
        if group and obj["kind"] == STATEFUL_SET.name:
            revision = names.revision_of(obj["metadata"]["name"])
            result += [renamed(obj, names.replica_name(revision, n)) for n in range(first_size(group))]
        elif group and obj["kind"] == budgets.KIND:
            result.append(budgets.for_replicas(obj, first_size(group) * group.spec.nodes))
        else:
            result.append(obj)
    return result


def first_size(group: WorkerGroup) -> int:
    """An autoscaled group starts with a replica even if its minimum is 0, which shows that one can start."""
    return max(group.min_replicas, 1) if group.spec.autoscale else group.min_replicas


def peer_objects(pool: InferencePool, group: str) -> list[Object]:
    """The Service that gives each pod a DNS name before it is ready, and the policy that admits peers."""
    spec = {
        "clusterIP": "None",
        "publishNotReadyAddresses": True,
        "selector": names.selector(pool.metadata.name, group),
    }
    name = names.peers_name(pool.metadata.name, group)
    return [owned_object(pool, group, "v1", "Service", name, spec=spec), *peers_policies(pool, group)]


def of_leaders(service: Object) -> Object:
    """The group's Service with only the first pod of each replica, which alone takes requests."""
    return service | {"spec": service["spec"] | {"selector": service["spec"]["selector"] | names.LEADER}}


def _with_topology(template: Object, topology: TopologySpec, path: FieldPath) -> Object:
    """Adds to the affinities that `podTemplate` gives."""
    peers = {"matchLabels": {names.REPLICA_LABEL: _OWN_NAME}}
    for kind, key in (("podAffinity", topology.pack), ("podAntiAffinity", topology.spread)):
        if key:
            terms = [*_terms(template["spec"], kind, path), {"labelSelector": peers, "topologyKey": key}]
            template = patch_template(template, {"spec": {"affinity": {kind: {_REQUIRED: terms}}}}, path)
    metadata = template["metadata"]
    queued = f"{_KUEUE}queue-name" in metadata["labels"]
    if queued and topology.pack and metadata.get("annotations", {}).keys().isdisjoint(_KUEUE_LEVELS):
        return patch_template(
            template, {"metadata": {"annotations": {_KUEUE_LEVELS[0]: topology.pack}}}, path
        )
    return template


def _terms(pod: Object, kind: str, path: FieldPath) -> list[Object]:
    try:
        return [*pod.get("affinity", {}).get(kind, {}).get(_REQUIRED, ())]
    except (AttributeError, TypeError):
        raise FieldError((*path, "spec", "affinity"), "a field has a type that a pod cannot have") from None
