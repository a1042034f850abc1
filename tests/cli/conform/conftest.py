import pytest

from support.checkpoints import write_checkpoint
from tercet_core.settings.process import ModelSettings


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return ModelSettings(name="tiny", source=str(write_checkpoint(tmp_path_factory.mktemp("tiny"))))
