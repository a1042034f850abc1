"""Models from a real S3-compatible server, a real registry and a claim's folder."""

import json
import os
import shutil

import pytest
from huggingface_hub import constants

from support import model_stores as stores
from tercet_core.errors import ModelNotFoundError, UnsupportedModelError
from tercet_core.models.adapters import fetch_adapter
from tercet_core.models.fetch import FetchSettings, fetch_all
from tercet_core.models.files import commit_of, fetch_model
from tercet_core.models.stores import claim, oci, s3
from tercet_core.models.stores.registry import Repository
from tercet_core.settings import sources
from tercet_core.settings.process import ModelSettings
from tercet_vllm.pinned_files import require_unchanged

TEXT = {"config.json": b'{"model_type": "other"}', "tokenizer.json": b"{}", "1_Pooling/config.json": b"{}"}
SHARDS = {"a.safetensors": b"a" * 300_000, "b c+d.safetensors": b"b" * 1000}
INDEX = {"model.safetensors.index.json": json.dumps({"weight_map": dict(enumerate(SHARDS))}).encode()}
MODEL = TEXT | INDEX | SHARDS
UNUSED = {"README.md": b"#", "consolidated.safetensors": b"c", "checkpoint-1/config.json": b"{}"}
ADAPTER = {"adapter_config.json": b'{"r": 4}', "adapter_model.safetensors": b"w"}
FORMS = ("modelcar", "modelpack", "oras_files", "oras_folder")
every_store = pytest.mark.parametrize("publish", ["s3", "pvc", *FORMS], indirect=True)


@pytest.fixture(scope="module")
def bucket(tmp_path_factory):
    with stores.running_s3(tmp_path_factory.mktemp("s3")) as running:
        yield running


@pytest.fixture(scope="module")
def registry(tmp_path_factory):
    with stores.running_registry(tmp_path_factory.mktemp("registry")) as running:
        yield running


@pytest.fixture(autouse=True)
def cache(bucket, registry, monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.startswith("AWS_") or name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    for name, value in (bucket.environment | registry.environment | {"DOCKER_CONFIG": str(tmp_path)}).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(constants, "HF_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(sources, "CLAIMS_FOLDER", tmp_path / "claims")
    return tmp_path / "cache"


@pytest.fixture
def name(tmp_path):
    return f"team/m{abs(hash(tmp_path))}"


@pytest.fixture
def publish(request, bucket, registry, name):
    """Puts files at one source, over any that are there."""

    def put(files):
        if request.param == "s3":
            return model_at(bucket.put(name, files))
        if request.param in FORMS:
            return model_at(registry.push(name, getattr(stores, request.param)(files)))
        for file, content in files.items():
            (path := sources.CLAIMS_FOLDER / "shared" / name / file).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
        return model_at(f"pvc://shared/{name}")

    return put


def model_at(source, revision=None):
    return ModelSettings(name="m", source=source, revision=revision)


def pin(model):
    return model_at(model.source, fetch_all(FetchSettings(models=(model,), any_family=True)).models[0].commit)


def contents(folder):
    files = (it for it in folder.rglob("*") if it.is_file() and not it.name.startswith("."))
    return {str(it.relative_to(folder)): it.read_bytes() for it in files}


def link(model, folder):
    fetch_all(FetchSettings(models=(model,), any_family=True, server_files=(), link_to=folder))
    return contents(folder)


@every_store
def test_a_server_gets_the_model_and_then_needs_no_store(publish, tmp_path, monkeypatch):
    model = pin(publish(MODEL | UNUSED))
    assert link(model, tmp_path / "first") == MODEL
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    monkeypatch.delenv("DOCKER_AUTH_CONFIG")
    assert link(model, tmp_path / "second") == MODEL
    assert commit_of(model, fetch_model(model, weights=True)) == model.revision


@every_store
def test_new_weights_at_an_old_path_are_never_served_as_the_old_revision(publish, cache):
    old = pin(publish(MODEL))
    fetch_model(old, weights=True)
    new = pin(model_at(publish(changed := MODEL | {"a.safetensors": b"x" * 300_000}).source, "a-label"))
    assert new.revision not in (old.revision, "a-label")
    assert contents(fetch_model(new, weights=True)) == changed
    if not old.source.startswith("pvc"):
        assert contents(fetch_model(old, weights=True)) == MODEL
    shutil.rmtree(cache, ignore_errors=True)
    if old.source.startswith("oci"):  # A registry keeps what a tag named before.
        assert contents(fetch_model(old, weights=True)) == MODEL
    else:
        with pytest.raises(ModelNotFoundError, match=f"no longer those of .* set revision: {new.revision}"):
            fetch_model(old, weights=True)


@every_store
def test_an_adapter_is_pinned_and_copied(publish, tmp_path):
    (found,) = fetch_all(FetchSettings(models=(), adapters=(adapter := publish(ADAPTER),))).models
    assert found.adapter_rank == 4 and found.commit
    assert contents(fetch_adapter(model_at(adapter.source, found.commit)).folder) == ADAPTER


@pytest.mark.parametrize("publish", ["s3", "modelpack", "oras_files"], indirect=True)
def test_a_gateway_downloads_no_weights_and_a_full_disk_begins_none(publish, cache, monkeypatch):
    model = pin(publish(MODEL))
    nearly_full = shutil.disk_usage(cache)._replace(free=2000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: nearly_full)
    with pytest.raises(ModelNotFoundError, match="are free"):
        fetch_model(model, weights=True)
    assert not set(SHARDS.values()) & set(contents(cache).values())


@pytest.mark.parametrize("publish", ["s3", "pvc"], indirect=True)
def test_files_that_no_engine_reads_do_not_change_the_revision(publish):
    assert pin(publish(MODEL)) == pin(publish({"README.md": b"new", "logs/state.json": b"{}"}))


@pytest.mark.parametrize("publish", ["s3", "modelpack", "modelcar"], indirect=True)
def test_a_download_goes_on_from_the_bytes_on_disk(publish, cache, monkeypatch):
    model, offsets = publish(MODEL), []
    owner, method = (s3, "_read") if model.source.startswith("s3") else (Repository, "read_blob")
    real = getattr(owner, method)

    def read_half_once(*arguments):
        whole = b"".join(real(*arguments))
        offsets.append(arguments[-1])
        if len(whole) > 1500 and not arguments[-1]:
            yield whole[:1500]
            raise KeyboardInterrupt
        yield whole

    monkeypatch.setattr(owner, method, read_half_once)
    for _ in range(20):
        try:
            folder = fetch_model(model, weights=True)
            break
        except KeyboardInterrupt:
            continue
    assert 1500 in offsets and contents(folder) == MODEL and not list(cache.rglob("*.partial"))


def test_an_object_that_is_replaced_after_the_listing_is_not_taken(bucket, name, monkeypatch, cache):
    model, real = pin(model_at(bucket.put(name, MODEL))), s3._read

    def replace_first(store, source, meta, offset):
        if meta["path"].endswith("a.safetensors"):
            bucket.put(name, {"a.safetensors": b"x" * 300_000})
        return real(store, source, meta, offset)

    monkeypatch.setattr(s3, "_read", replace_first)
    with pytest.raises(ModelNotFoundError, match="changed during its download"):
        fetch_model(model, weights=True)
    assert not any(content.startswith(b"x") for content in contents(cache).values())


@pytest.mark.parametrize(
    ("source", "variables", "words"),
    [
        ("s3://models/absent", {}, "has no model's files"),
        ("s3://absent/m", {}, "NoSuchBucket; check the bucket's name"),
        ("s3://models/m", {"AWS_SECRET_ACCESS_KEY": "wrong"}, "SignatureDoesNotMatch; check AWS_"),
        ("s3://models/m", {"AWS_ACCESS_KEY_ID": None, "AWS_SECRET_ACCESS_KEY": None}, "AccessDenied"),
        ("s3://models/m", {"AWS_ENDPOINT_URL": "http://127.0.0.1:1"}, "AWS_ENDPOINT_URL"),
        ("s3://models/m", {"AWS_ENDPOINT_URL": "127.0.0.1:1"}, "AWS_ENDPOINT_URL must be a URL"),
        ("s3://models/m", {"AWS_ACCESS_KEY_ID": "secret\n"}, "AWS_ACCESS_KEY_ID must be one word"),
        ("oci://{}/absent:v1", {}, "404; check the name"),
        ("oci://{}/absent:v1", {"DOCKER_AUTH_CONFIG": None}, "401; .*DOCKER_AUTH_CONFIG"),
        ("oci://{}/absent:v1", {"DOCKER_AUTH_CONFIG": "user:secret"}, "read DOCKER_AUTH_CONFIG as the JSON"),
        ("oci://{}/absent:v1", {"TERCET_PLAIN_HTTP_REGISTRIES": None}, "TERCET_PLAIN_HTTP_REGISTRIES"),
        ("pvc://shared/m", {}, "outside a cluster, give the folder"),
        ("gs://bucket/m", {}, "URL of another kind"),
    ],
)
def test_a_refusal_is_one_line_that_stays_the_same(registry, monkeypatch, source, variables, words):
    for variable, value in variables.items():
        monkeypatch.setenv(variable, value) if value else monkeypatch.delenv(variable)
    messages = set()
    for _ in range(2):
        with pytest.raises(ModelNotFoundError, match=rf"\A.*{words}.*\Z") as caught:
            fetch_model(model_at(source.format(registry.host)), weights=False)
        messages.add(str(caught.value))
    assert len(messages) == 1 and "secret" not in messages.pop()


def test_an_images_later_layers_replace_and_remove_files(registry, name):
    stale = {"model.safetensors": b"old", "2_Old/config.json": b"{}", "tokenizer.json": b"old"}
    removal = stores.image_layer({"models/.wh.model.safetensors": b"", "models/2_Old/.wh..wh..opq": b""})
    registry.push(name, [*stores.modelcar(stale), removal, stores.modelcar(MODEL)[1]])
    registry.push(name, stores.oras_files({"provenance.json": b"{}"}), "attestation")
    source = registry.push_index(name, {"unknown": "attestation", "linux": "v1"})
    assert contents(fetch_model(model_at(source), weights=True)) == MODEL


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("path", ["../../../../escaped.json", "1_a/../../../../../config.json"])
def test_no_name_leads_out_of_the_cache(registry, name, tmp_path, form, path):
    source = registry.push(name, getattr(stores, form)(MODEL | {path: b"{}"}))
    with pytest.raises(UnsupportedModelError, match="outside its folder"):
        fetch_model(model_at(source), weights=True)
    assert all({"layers", "blobs"} & set(it.parts) for it in tmp_path.rglob("*.json"))


def test_no_link_in_an_archive_is_followed(registry, name, tmp_path):
    (outside := tmp_path / "outside").mkdir()
    through = registry.push(name, stores.modelcar({"1_Pooling": str(outside)} | MODEL))
    assert contents(fetch_model(model_at(through), weights=True)) == MODEL and not contents(outside)
    linked = registry.push(name, stores.modelcar(MODEL | {"tokenizer.json": str(outside / "file")}))
    with pytest.raises(UnsupportedModelError, match="is a link"):
        fetch_model(model_at(linked), weights=False)


@pytest.mark.parametrize(
    ("layers", "words"),
    [
        (stores.modelcar({}), "must have the model in /models"),
        (stores.oras_files({"a/config.json": b"{}", "b/config.json": b"{}"}), "several models: 'a' and 'b'"),
        ([(f"{stores.TAR}+lz4", b"not a tar" * 100, {})], "not a whole tar archive"),
    ],
)
def test_an_artifact_that_is_not_one_model_is_refused(registry, name, layers, words):
    with pytest.raises(UnsupportedModelError, match=words):
        fetch_model(model_at(registry.push(name, layers)), weights=False)


def test_a_large_image_needs_a_cache_that_the_gateways_share(registry, name, monkeypatch, cache):
    monkeypatch.setattr(oci, "SMALL_ARCHIVE_BYTES", 100)
    model = model_at(registry.push(name, stores.modelcar(MODEL)))
    with pytest.raises(ModelNotFoundError, match="set modelCache"):
        pin(model)
    assert not cache.exists()
    fetch_all(FetchSettings(models=(model,), any_family=True, weights=True))
    assert pin(model).revision.startswith("sha256:")


@pytest.mark.parametrize("publish", ["pvc"], indirect=True)
def test_a_large_file_that_keeps_its_size_and_time_still_changes_the_revision(publish, monkeypatch):
    monkeypatch.setattr(claim, "_WHOLE_BYTES", 10_000)
    old = pin(publish(MODEL))
    before = (file := fetch_model(old, weights=True) / "a.safetensors").stat()
    file.write_bytes(b"a" * 100_000 + b"x" * 20_000 + b"a" * 180_000)
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert pin(model_at(old.source)) != old


@pytest.mark.parametrize("publish", ["pvc"], indirect=True)
def test_a_server_that_restarts_on_replaced_files_does_not_start(publish, tmp_path):
    link(model := pin(publish(MODEL)), folder := tmp_path / "model")
    require_unchanged(command := ["vllm", "serve", str(folder)])
    (fetch_model(model, weights=True) / "a.safetensors").write_bytes(b"new")
    with pytest.raises(OSError, match=r"a\.safetensors has changed"):
        require_unchanged(command)
