import functools

import pytest

from support.architectures import ARCHITECTURE_MODELS
from support.checkpoints import write_checkpoint
from tercet_core.settings.process import ModelSettings


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return ModelSettings(name="tiny", source=str(write_checkpoint(tmp_path_factory.mktemp("tiny"))))


@pytest.fixture(scope="session")
def model_of(tmp_path_factory):
    """Gives the tiny model that `ARCHITECTURE_MODELS` has under a name."""

    @functools.cache
    def write(name):
        folder = write_checkpoint(tmp_path_factory.mktemp(name), **ARCHITECTURE_MODELS[name])
        return ModelSettings(name=name, source=str(folder))

    return write
