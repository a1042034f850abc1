"""Downloads by the hub's real client, from a hub on loopback."""

import json
import shutil
import socket
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants, hf_hub_download

from support.hub import FIRST, REPOSITORY, SECOND, Hub
from tercet_core.errors import ModelNotFoundError, UnsupportedModelError
from tercet_core.models.files import fetch_model, weight_files
from tercet_core.settings.process import ModelSettings

MODEL = ModelSettings(name="m", source=REPOSITORY)
TEXT = {"config.json", "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"}
SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
OTHER_FORMS = {
    "consolidated.safetensors",
    "model-fp8/model.safetensors",
    "model-old.safetensors",
    "model.bin",
}


def hub_with(tmp_path, names, shards=()):
    for name in {*TEXT, *names, *shards}:
        (path := tmp_path / "repository" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps({"name": name, "weight_map": dict(enumerate(shards))}))
    return Hub(tmp_path / "repository")


def refusing(status, headers):
    class Refuse(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(status)
            for name, value in headers.items():
                self.send_header(name, value)
            self.end_headers()

        do_HEAD = do_GET

    return ThreadingHTTPServer(("127.0.0.1", 0), Refuse)


def downloaded(hub):
    return {name for _, name in hub.downloads}


@pytest.mark.parametrize(
    "form", ["model-0000{}-of-00002", "model.safetensors-0000{}-of-00002", "pytorch_model-{}", "part [{}]"]
)
def test_the_index_alone_says_which_weights_come(serve, tmp_path, form):
    shards = [f"{form.format(number)}.safetensors" for number in (1, 2)]
    hub = serve(hub_with(tmp_path, {INDEX, *OTHER_FORMS}, shards))
    folder = fetch_model(MODEL, weights=True)
    assert [path.name for path in weight_files(folder)] == shards
    assert downloaded(hub) == {*TEXT, INDEX, *shards}

    (folder / shards[1]).unlink()
    assert len(weight_files(fetch_model(MODEL, weights=True))) == 2


@pytest.mark.parametrize("has_json", [True, False])
def test_other_vocabularies_come_only_without_a_tokenizer_json(serve, tmp_path, has_json):
    always = {"chat_template.json", "preprocessor_config.json", "modules.json", "1_Pooling/config.json"}
    others = {"tekken.json", "tiktoken.model", "tokenization_kimi.py", "original/tokenizer.model"}
    hub_with(tmp_path, {SINGLE, "modeling_kimi.py", "onnx/config.json", *always, *others}).server_close()
    if not has_json:
        (tmp_path / "repository" / "tokenizer.json").unlink()
    hub = serve(Hub(tmp_path / "repository"))
    folder = fetch_model(MODEL, weights=False)
    assert downloaded(hub) == always | (TEXT if has_json else others | TEXT - {"tokenizer.json"})
    hub.shutdown()
    hub.server_close()
    assert fetch_model(MODEL, weights=False) == folder


@pytest.mark.parametrize("other", ["chat_template.jinja", "tokenizer_config.json", None])
def test_a_cache_needs_a_processors_template_only_if_it_is_the_only_one(serve, tmp_path, other):
    hub_with(tmp_path, {SINGLE, "chat_template.json"}).server_close()
    (tmp_path / "repository" / "chat_template.jinja").unlink()
    if other:
        (tmp_path / "repository" / other).write_text(json.dumps({"chat_template": "text"}))
    serve(Hub(tmp_path / "repository"))
    (file := fetch_model(MODEL, weights=True) / "chat_template.json").unlink()
    assert fetch_model(MODEL, weights=True) == file.parent
    assert file.is_file() == (other is None)


def test_a_repository_in_only_its_publishers_format_is_refused_by_name(serve, tmp_path):
    (folder := tmp_path / "repository").mkdir()
    for name in ("params.json", "tekken.json", "consolidated.safetensors"):
        (folder / name).write_text("{}")
    serve(Hub(folder))
    with pytest.raises(UnsupportedModelError, match=r"has only params\.json"):
        fetch_model(MODEL, weights=False)


def test_a_single_file_makes_shards_needless(serve, tmp_path):
    hub = serve(hub_with(tmp_path, {SINGLE, INDEX, *OTHER_FORMS}, ["model-00001-of-00001.safetensors"]))
    fetch_model(MODEL, weights=True)
    assert downloaded(hub) == {*TEXT, INDEX, SINGLE}


def test_weights_in_other_forms_are_refused_undownloaded(serve, tmp_path):
    hub = serve(hub_with(tmp_path, OTHER_FORMS))
    with pytest.raises(UnsupportedModelError, match="only safetensors"):
        weight_files(fetch_model(MODEL, weights=True))
    assert downloaded(hub) == TEXT


def test_weights_are_of_the_commit_whose_config_was_checked(serve, tmp_path):
    hub = serve(hub_with(tmp_path, {SINGLE}))
    checked = fetch_model(MODEL, weights=False)
    hub.main = SECOND
    assert fetch_model(MODEL, weights=True) == checked
    assert [FIRST, SINGLE] in hub.downloads


def test_a_cache_that_another_program_filled_in_part_is_completed(serve, tmp_path):
    serve(hub_with(tmp_path, {SINGLE}))
    for name in ("config.json", "tokenizer.json"):
        hf_hub_download(REPOSITORY, name)
    assert {path.name for path in fetch_model(MODEL, weights=False).iterdir()} == TEXT


@pytest.mark.parametrize("held", [{"config.json"}, TEXT])
def test_a_partial_cache_does_not_hide_the_hubs_refusal(serve, tmp_path, monkeypatch, held):
    serve(hub_with(tmp_path, {SINGLE}))
    for name in held:
        hf_hub_download(REPOSITORY, name)
    monkeypatch.setenv("HF_TOKEN", "wrong")
    with pytest.raises(ModelNotFoundError, match="is gated"):
        fetch_model(MODEL, weights=True)


@pytest.mark.parametrize(
    ("status", "code", "said", "words"),
    [
        (401, "GatedRepo", "", "is gated"),
        (403, "GatedRepo", "", "is gated"),
        (401, "RepoNotFound", "", "check the name"),
        (403, "", "", "check the name"),
        (404, "RevisionNotFound", "", "no revision 'v2'"),
        (404, "", "", "at revision 'v2' is not"),
        (401, "", "Invalid credentials in Authorization header", "refuses the token"),
        (403, "", "Access to this resource is disabled.", r"403 \(Access to this resource is disabled"),
        (429, "", "", "429; try again later"),
        (503, "", "", "503; try again later"),
    ],
)
def test_each_refusal_of_the_hub_is_one_line(serve, status, code, said, words):
    serve(refusing(status, {"X-Error-Code": code, "X-Error-Message": said}))
    with pytest.raises(ModelNotFoundError, match=rf"\A.*{words}.*\Z"):
        fetch_model(MODEL.model_copy(update={"revision": "v2"}), weights=True)


@pytest.mark.timeout(30)
def test_a_hub_that_never_answers_is_given_up(point_at, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_DOWNLOAD_TIMEOUT", 0.1)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        point_at(silent.getsockname()[1])
        with pytest.raises(ModelNotFoundError, match=r"timed out.*check the network"):
            fetch_model(MODEL, weights=False)


def test_weights_that_the_disk_cannot_hold_are_not_begun_but_those_held_need_no_room(
    serve, tmp_path, monkeypatch
):
    hub = serve(hub_with(tmp_path, {SINGLE}))
    fetch_model(MODEL, weights=False)
    full = shutil.disk_usage(tmp_path)._replace(free=1)
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "disk_usage", lambda _: full)
        with pytest.raises(ModelNotFoundError, match=r"cannot store .* are free"):
            fetch_model(MODEL, weights=True)
    assert downloaded(hub) == TEXT

    fetch_model(MODEL, weights=True)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: full)
    assert fetch_model(MODEL.model_copy(update={"revision": SECOND}), weights=True).name == SECOND


def test_a_cache_that_cannot_be_written_is_named(serve, tmp_path):
    serve(hub_with(tmp_path, {SINGLE}))
    (tmp_path / "cache").touch()
    with pytest.raises(
        ModelNotFoundError, match=f"cannot store {REPOSITORY} in the cache {tmp_path}/cache: "
    ):
        fetch_model(MODEL, weights=True)
