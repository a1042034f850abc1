import json
import subprocess
import sys
from contextlib import ExitStack
from dataclasses import replace

import pytest

from support.sandbox_probes import DEFAULT_LIMITS, STAGE, Targets
from tercet_tools.sandbox.python import client
from tercet_tools.sandbox.python.client import Sandbox


@pytest.fixture(scope="module")
def make(tmp_path_factory):
    """Gives a sandbox and its scratch folder. With `abi`, it uses Landlock as an older kernel has it."""
    if sys.platform != "linux":
        pytest.skip("the sandbox needs Linux")
    with ExitStack() as stack:

        def make(abi=client.NEWEST_ABI, **limits):
            scratch = tmp_path_factory.mktemp("scratch")
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr(client, "NEWEST_ABI", abi)
                sandbox = Sandbox(replace(DEFAULT_LIMITS, **limits), scratch)
            stack.callback(sandbox.close)
            assert sandbox.unavailable is None
            return sandbox, scratch

        yield make


class Stage:
    def __init__(self, process):
        self._process = process
        self.targets = Targets(*json.loads(process.stdout.readline()))

    def harm(self):
        return set(json.loads(self._process.communicate()[0]))


@pytest.fixture
def stage():
    """Files, listeners and a process to aim at. In /tmp, since a socket's path must be short."""
    if sys.platform != "linux":
        pytest.skip("the sandbox needs Linux")
    command = [sys.executable, "-c", STAGE, "/tmp"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        yield Stage(process)
