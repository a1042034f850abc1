"""The command itself: its exit codes, its options, and its errors."""

import shutil
import signal
import socket
import subprocess
import sys

import pytest

from support.checkpoints import write_checkpoint
from support.conformance import judge, served, verdicts
from support.members import mount
from support.processes import running, worker
from tercet_core.errors import TercetError
from tercet_core.settings.process import CredentialSettings

COMMAND = [sys.executable, "-m", "tercet", "conform"]


@pytest.fixture
def closed_port():
    """An address of the test's own, at which nothing listens."""
    with socket.socket() as held:
        held.bind(("127.0.0.2", 0))
        yield "{}:{}".format(*held.getsockname())


def test_the_command_fails_against_other_weights_and_watches_a_drain(tiny, tmp_path):
    other = write_checkpoint(tmp_path, seed=1)
    with running(worker("decode", [tiny])) as (decode,):
        arguments = ["--model-files", other, "--rule", "fingerprint", "--rule", "draining", "--drain"]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        with subprocess.Popen([*COMMAND, decode.address, *arguments], **pipes) as command:
            assert "SIGTERM" in command.stderr.readline()
            decode.signal(signal.SIGTERM)
            found = verdicts(command.communicate()[0].splitlines())
    assert (list(found["FAIL"]), list(found["pass"])) == (["fingerprint"], ["draining"])
    assert command.returncode == 1


async def test_a_model_that_is_not_here_needs_its_files_named(tiny, tmp_path):
    source = shutil.copytree(tiny.source, tmp_path / "model")
    async with served("prefill", tiny.model_copy(update={"source": str(source)})) as address:
        moved = source.rename(tmp_path / "moved")
        with pytest.raises(TercetError, match="--model-files"):
            await judge(address)
        assert "page-values" in (await judge(address, "page-values", model_files=moved))["pass"]


async def test_a_worker_that_cannot_reach_the_peer_is_told_of_the_option(tiny, closed_port):
    async with served("decode", tiny) as address:
        found = await judge(address, "handoff-call", "handoff-values", dial=closed_port, listen="127.0.0.1")
    assert "--dial" in found["FAIL"]["handoff-call"]
    assert "handoff-call" in found["skip"]["handoff-values"]


async def test_bad_options_are_named(tiny):
    async with served("decode", tiny) as address:
        with pytest.raises(TercetError, match="no rule 'page-rope'; it has describe"):
            await judge(address, "page-rope")
        with pytest.raises(TercetError, match="no model 'other'"):
            await judge(address, model="other")
        with pytest.raises(TercetError, match="cannot listen"):
            await judge(address, dial=address)


async def test_a_worker_cannot_forge_a_line(tiny):
    async with served("prefill", tiny.model_copy(update={"name": "x\npass  forged  yes"})) as address:
        assert list((await judge(address, "health"))["pass"]) == ["health"]


@pytest.mark.parametrize("address", ["", "localhost", "http://localhost:9000", "localhost:70000", "::1:9"])
async def test_a_malformed_address_is_refused(address):
    with pytest.raises(TercetError, match="write it like"):
        await judge(address)


async def test_nobody_at_the_address(closed_port):
    with pytest.raises(TercetError, match=r"no tercet\.v1 worker answers"):
        await judge(closed_port)


def test_a_worker_with_a_secret_is_tested_with_it_and_without(tiny, tmp_path):
    secrets = mount(tmp_path / "secrets", current="a-secret-of-the-pool")
    with running(worker("decode", [tiny], trust=CredentialSettings(secrets_dir=secrets))) as (decode,):
        command = [*COMMAND, decode.address, "--rule", "members-only", "--rule", "handoff-values"]
        member, stranger = (
            subprocess.run([*command, *option], capture_output=True, text=True)
            for option in (["--secrets", secrets], [])
        )
    assert verdicts(member.stdout.splitlines())["pass"].keys() == {"members-only", "handoff-values"}
    assert stranger.returncode and "--secrets" in stranger.stderr
