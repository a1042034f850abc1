"""Which of the cached objects count as one pool's."""

from tercet_operator.kube import names
from tercet_operator.kube.cache import InformerCache
from tercet_operator.kube.kinds import CONFIG_MAP, POOL, ObjectRef
from tercet_operator.kube.scope import PoolScope

POOL_REF = ObjectRef(POOL, "team", "demo")


def scope_with(*objects):
    cache = InformerCache()
    for obj in objects:
        cache.record(obj)
    return PoolScope(None, cache, POOL_REF, "ours")


def labelled(kind, name, owner, phase="Running", **metadata):
    metadata |= {"name": name, "namespace": "team", "labels": names.labels("demo", "decode")}
    metadata["ownerReferences"] = [owner | {"controller": True}]
    return {"kind": kind, "metadata": metadata, "spec": {}, "status": {"phase": phase}}


def test_an_object_of_an_earlier_pool_with_the_same_name_is_not_a_child():
    for uid, owned in (("ours", True), ("earlier", False)):
        scope = scope_with(labelled("ConfigMap", "demo-gateway", {"uid": uid}))
        assert bool(scope.child(CONFIG_MAP, "gateway")) == owned


def test_a_pod_may_be_running_until_its_grace_period_ends():
    owner = {"name": "demo-decode-abc"}
    scope = scope_with(
        labelled("Pod", "running", owner),
        labelled("Pod", "stopping", owner, deletionTimestamp="2999-01-01T00:00:00Z"),
        labelled("Pod", "on-a-lost-node", owner, deletionTimestamp="2000-01-01T00:00:00Z"),
        labelled("Pod", "evicted", owner, phase="Failed"),
        labelled("Pod", "only-labelled", {"name": "other-abc"}),
    )
    assert {pod.ref.name for pod in scope.running_pods("decode")} == {"running", "stopping"}
