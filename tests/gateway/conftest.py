import pytest

from gateway.harness import write_sentencepiece_model
from support.processes import SMOL
from tercet_core.models.files import fetch_model
from tercet_gateway.text.model import ModelText


@pytest.fixture(scope="session")
def text_folders(tmp_path_factory):
    return {
        "byte-level": fetch_model(SMOL, weights=False),
        "sentencepiece": write_sentencepiece_model(tmp_path_factory.mktemp("sentencepiece")),
    }


@pytest.fixture(scope="session", params=["byte-level", "sentencepiece"])
def text_folder(request, text_folders):
    return text_folders[request.param]


@pytest.fixture(scope="session")
def model_text(text_folder):
    return ModelText(text_folder, "test")
