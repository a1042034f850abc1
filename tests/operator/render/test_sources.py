"""Which sources a manifest may have, and the volumes that `pvc://` gives pods."""

import pytest

from support.rendering import OLDER, classes, pods, pool_of
from tercet_core.errors import ManifestError
from tercet_operator.render.fetch import fetch_job

VALID = (
    *("owner/model", "gpt2", "/models/a://b", "./a:b", "run:7/last", "~/m"),
    *("pvc://models", "pvc://a.b/team/.hidden/Deep Seek/", "s3://bucket", "s3://my.bucket/a/b+c/"),
    *("oci://r.example/a/b-c:v1.0", "oci://registry:5000/m", "oci://localhost/m", "oci://[::1]:5000/m:1"),
    f"oci://r.example/m:v1@sha256:{'a' * 64}",
)
INVALID = (
    *("gs://bucket/m", "hf://owner/model", "https://example.com/m", "S3://bucket/m", "s3:/bucket/m", "a\nb"),
    *("pvc://", "pvc:///m", "pvc://Claim/m", "pvc://a/../b", "pvc://a/b/..", "pvc://a//b", "pvc://../a"),
    *("s3://", "s3://key:secret@bucket/m", "s3://bucket/./m", "s3://bucket/m\n"),
    *("oci://r.example", "oci://owner/model", "oci://r.example/Model", "oci://r.example/m:"),
    *("oci://r.example/m@sha256:abc", "oci://user@r.example/m", "oci://r.example/../m"),
)
ON_CLAIM = [{"name": "m", "source": "pvc://weights/m"}]
MOUNT = "/var/lib/tercet/claims/weights"


@pytest.mark.parametrize("source", VALID)
def test_each_form_of_source_is_taken(source):
    assert pool_of(models=[{"name": "m", "source": source}]).spec.models[0].source == source


@pytest.mark.parametrize("source", INVALID)
def test_other_urls_are_refused_with_the_forms_to_use(source):
    with pytest.raises(ManifestError, match=r"models\[0\]\.source: .* give a hub id, a folder, pvc://"):
        pool_of(models=[{"name": "m", "source": source}])


def with_job(**spec):
    found, pool = pods(**spec), pool_of(**spec)
    return found | {"job": fetch_job(pool, pool.spec.models, classes(), found)["spec"]["template"]["spec"]}


@pytest.mark.parametrize(
    "spec",
    [
        {},
        {"engine": "vllm"},
        {"modelCache": {"claimName": "weights"}},
        {"decode": {"kvCache": {"cold": {"size": "1Gi", "claimName": "weights"}}}},
    ],
)
def test_every_reader_mounts_the_claim_once_and_read_only(spec):
    for pod in with_job(models=ON_CLAIM, **spec).values():
        (volume,) = (it for it in pod["volumes"] if "persistentVolumeClaim" in it)
        mount = {"name": volume["name"], "mountPath": MOUNT, "readOnly": True}
        fetchers = [it for it in pod.get("initContainers", ()) if it["name"] == "tercet-model"]
        assert all(mount in it["volumeMounts"] for it in (pod["containers"][0], *fetchers))


def test_the_kubelet_leaves_the_files_owner_alone_and_tools_see_none():
    found = with_job(models=ON_CLAIM, tools={"builtin": ["python"]})
    assert "weights" not in str(found.pop("tools"))
    for pod in found.values():
        (claim,) = filter(None, (it.get("persistentVolumeClaim") for it in pod["volumes"]))
        assert claim == {"claimName": "weights", "readOnly": True}


def test_an_adapters_claim_reaches_the_container_that_copies_it():
    adapter = {"name": "a", "source": "pvc://weights/a"}
    status = {"models": [adapter | {"revision": "c" * 40, "adapterRank": 8}]}
    models = [{"name": "m", "source": "owner/model", "adapters": [adapter]}]
    added = pods(engine="vllm", models=models, status=status)["decode"]["initContainers"]
    (copier,) = (it for it in added if it["name"] == "tercet-adapters")
    assert MOUNT in [it["mountPath"] for it in copier["volumeMounts"]]


def test_an_image_that_cannot_read_a_url_is_not_given_one():
    with pytest.raises(ManifestError, match=r"models\[0\]\.source: .* too old"):
        pods(models=ON_CLAIM, status=OLDER)
