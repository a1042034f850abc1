from functools import cache

import pytest
from tests_vllm.pool import gateway_before
from tests_vllm.servers import Vllm, relayed, started_pair, wait_ready

from tercet_gateway.serving import model_registry


def pytest_addoption(parser):
    parser.addoption("--vllm", default="vllm", help="the program to start")
    parser.addoption("--attach", metavar="PREFILL,DECODE", help="use running servers, each as host:port")


def pytest_collection_modifyitems(items):
    """The largest pool goes first, because `servers` keeps its memory until the session ends."""
    items.sort(key=lambda item: item.path.name != "test_replicas.py")


@pytest.fixture(scope="session", autouse=True)
def one_tokenizer():
    """Each test has a gateway of its own, and loading the tokenizer is most of its start."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(model_registry, "ModelText", cache(model_registry.ModelText))
        yield


@pytest.fixture(scope="session")
def servers(pytestconfig, tmp_path_factory):
    if addresses := pytestconfig.getoption("--attach"):
        yield wait_ready(*map(Vllm, addresses.split(",")))
        return
    program, logs = pytestconfig.getoption("--vllm"), tmp_path_factory.mktemp("vllm")
    with started_pair(program, logs) as ready:
        yield ready


@pytest.fixture(scope="module")
def warm_servers(pytestconfig, tmp_path_factory):
    """A second prefill and decode server, each with a warm tier."""
    if pytestconfig.getoption("--attach"):
        pytest.skip("it needs more servers than the two that are attached")
    program, logs = pytestconfig.getoption("--vllm"), tmp_path_factory.mktemp("warm")
    with started_pair(program, logs, warm=True) as ready:
        yield ready


@pytest.fixture
def prefill(servers):
    return servers[0]


@pytest.fixture
def decode(servers):
    return servers[1]


@pytest.fixture
async def to_prefill(prefill):
    async with relayed(prefill) as relay:
        yield relay


@pytest.fixture
async def to_decode(decode):
    async with relayed(decode) as relay:
        yield relay


@pytest.fixture
async def gateway(prefill, decode):
    async with gateway_before([prefill], [decode]) as gateway:
        yield gateway


@pytest.fixture
async def watched(to_prefill, to_decode):
    """A gateway that reaches both servers through relays."""
    async with gateway_before([to_prefill], [to_decode]) as gateway:
        yield gateway
