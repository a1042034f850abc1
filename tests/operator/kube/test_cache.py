"""What the operator remembers of the cluster, when events and listings arrive in awkward orders."""

from tercet_operator.kube.cache import CachedObject, InformerCache
from tercet_operator.kube.kinds import CONFIG_MAP, POOL, ObjectRef


def child(name, uid="1", kind="ConfigMap", **fields):
    metadata = {"name": name, "namespace": "team", "uid": uid, "labels": {"tercet.dev/pool": "demo"}}
    return {"apiVersion": "v1", "kind": kind, "metadata": metadata, **fields}


def names(cache):
    return {seen.ref.name for seen in cache.of_pool(ObjectRef(POOL, "team", "demo"), CONFIG_MAP)}


def test_a_late_deletion_does_not_remove_a_successor():
    cache = InformerCache()
    cache.record(child("a", uid="new"))
    cache.record(child("a", uid="old"), deleted=True)
    assert names(cache) == {"a"}


async def test_a_listing_corrects_the_past_but_not_what_was_watched_meanwhile():
    cache = InformerCache()
    cache.record(child("deleted-unseen"))

    async def listing():
        yield child("listed")
        yield child("deleted-meanwhile")
        cache.record(child("deleted-meanwhile"), deleted=True)
        cache.record(child("made-meanwhile"))

    await cache.replace(CONFIG_MAP, listing())
    assert names(cache) == {"listed", "made-meanwhile"}


def test_no_key_is_kept_in_memory():
    secret = child("keys", kind="Secret", data={"default": "c2VjcmV0"})
    secret["metadata"]["annotations"] = {"last-applied": "c2VjcmV0"}
    assert "c2VjcmV0" not in repr(CachedObject.of(secret))


def test_a_fingerprint_follows_content_and_not_status():
    plain = CachedObject.of(child("a", data={"k": "1"})).fingerprint
    assert CachedObject.of(child("a", data={"k": "1"}, status={"n": 2})).fingerprint == plain
    assert CachedObject.of(child("a", data={"k": "2"})).fingerprint != plain
