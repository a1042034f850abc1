"""Runs a vLLM pool under `tercet up`, for tests that need a model of their own."""

import json
import os
import shutil
from contextlib import contextmanager
from pathlib import Path

import pytest
from tests_vllm.servers import POOL

from gateway.harness import client_of
from support.processes import wait_until
from support.up import Up


@contextmanager
def running(pytestconfig, folder, model, **fields):
    """Yields a ready `tercet up` that serves `model`. The manifest and the state go in `folder`."""
    if pytestconfig.getoption("--attach"):
        pytest.skip("it needs servers of its own")
    spec = POOL["spec"] | {"models": [model]} | fields
    (manifest := folder / "pool.yaml").write_text(json.dumps(POOL | {"spec": spec}))
    programs = Path(shutil.which(pytestconfig.getoption("--vllm"))).parent
    env = {"PATH": f"{programs}{os.pathsep}{os.environ['PATH']}"}
    with Up(manifest, "--state-dir", folder / "state", env=env) as up:
        wait_until(lambda: "curl " in up.stdout or up.popen.poll() is not None, "vLLM to start", 800)
        yield up.wait_ready()


@contextmanager
def served(pytestconfig, folder, model, **fields):
    """Yields a client of such a pool."""
    with running(pytestconfig, folder, model, **fields) as up, client_of(up) as client:
        yield client.with_options(timeout=300)
