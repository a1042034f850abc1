import pytest

from support.checkpoints import write_checkpoint
from tercet_core.settings.process import ModelSettings


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    folder = write_checkpoint(tmp_path_factory.mktemp("tiny"), max_position_embeddings=16384)
    return (ModelSettings(name="smol", source=str(folder)),)
