import pytest

from support.checkpoints import write_checkpoint
from support.processes import running, worker
from support.sessions import session
from tercet_core.settings.process import ModelSettings


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    folder = write_checkpoint(tmp_path_factory.mktemp("tiny"), max_position_embeddings=8192)
    return ModelSettings(name="tiny", source=str(folder))


@pytest.fixture(scope="module")
def workers(tiny):
    with running(worker("prefill", [tiny]), worker("decode", [tiny])) as both:
        yield both


@pytest.fixture
async def prefill(workers):
    async with session(workers[0].address) as opened:
        yield opened


@pytest.fixture
async def decode(workers):
    async with session(workers[1].address) as opened:
        yield opened
