"""Which of a repository's files a third-party server finds in its folder."""

import json

import pytest
from huggingface_hub import constants, snapshot_download

from support.hub import REPOSITORY, Hub
from support.vllm_pools import vllm_manifest
from tercet.local.models import server_folders
from tercet_core.errors import UnsupportedModelError
from tercet_core.manifest import parse_pool
from tercet_core.models.fetch import FetchSettings, fetch_all
from tercet_core.models.files import fetch_model
from tercet_core.models.server_files import CODE_FILES, MISTRAL_FILES
from tercet_core.models.tokenizer import needs_conversion
from tercet_core.resources.accelerator import builtin_accelerators
from tercet_core.settings.process import ModelSettings

MODEL = ModelSettings(name="m", source=REPOSITORY)
TEXT = {"config.json", "tokenizer.json", "tokenizer_config.json"}
SHARDED = {"model.safetensors.index.json", "model-1.safetensors"}
MISTRAL = {"consolidated.safetensors", "params.json", "tekken.json", "tokenizer.model.v3"}
NEVER = {"README.md", "onnx/model.safetensors", "original/model.py", "onnx/preprocessor_config.json"}


@pytest.fixture
def link(serve, tmp_path):
    def run(names, extra=(), *, shared_cache=False):
        for name in TEXT | NEVER | names:
            (path := tmp_path / "repository" / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_text(json.dumps({"name": name, "weight_map": {"w": "model-1.safetensors"}}))
        serve(Hub(tmp_path / "repository"))
        if shared_cache:
            snapshot_download(REPOSITORY)
        job = FetchSettings(models=(MODEL,), any_family=True, server_files=extra, weights=True)
        fetch_all(job)
        constants.HF_HUB_OFFLINE = True  # The fixture restores it.
        fetch_all(job.model_copy(update={"weights": False, "link_to": (folder := tmp_path / "model")}))
        files = {str(it.relative_to(folder)): it for it in folder.rglob("*") if it.is_file()}
        assert all(json.loads(file.read_text())["name"] == name for name, file in files.items())
        return files.keys() - TEXT

    return run


@pytest.mark.parametrize("shared_cache", [False, True])
def test_mistrals_own_formats_stay_out_even_if_the_cache_has_them(link, shared_cache):
    assert link(SHARDED | MISTRAL | {"modeling.py"}, shared_cache=shared_cache) == SHARDED
    pool, cached = parse_pool(vllm_manifest({"source": REPOSITORY})), fetch_model(MODEL, weights=True)
    with server_folders(pool, builtin_accelerators(), [cached]) as (folder,):
        assert {it.name for it in folder.rglob("*")} == TEXT | SHARDED
        # `tercet up` makes no links to a folder that has nothing else.
        with server_folders(pool, builtin_accelerators(), [folder]) as again:
            assert again == [folder]


@pytest.mark.parametrize(
    ("seen", "unseen", "extra"),
    [
        ({"model.safetensors", "2_Dense/model.safetensors"}, SHARDED | {"pytorch_model.bin"}, ()),
        ({"pytorch_model.bin"}, {"training_args.bin"}, ()),
        (MISTRAL, set(), ()),
        (SHARDED | MISTRAL, set(), MISTRAL_FILES),
        (SHARDED | {"modeling.py", "vocab.txt"}, MISTRAL, CODE_FILES),
    ],
)
def test_a_server_gets_one_form_of_the_weights_and_what_its_arguments_need(link, seen, unseen, extra):
    assert link(seen | unseen, extra) == seen


def test_a_repository_without_weights_is_refused(link):
    with pytest.raises(UnsupportedModelError, match="has no weights"):
        link({"model.gguf"})


def test_a_folder_with_a_tokenizer_from_before_tekken_gets_one_that_takes_grammars(tmp_path):
    for name in ("tokenizer.json", "tokenizer.model.v3"):
        (tmp_path / name).write_text("{}")
    assert not needs_conversion(tmp_path)
    (tmp_path / "consolidated.safetensors").touch()
    assert needs_conversion(tmp_path)
