"""What the code cannot reach. Everything that it aims at is the test's own."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

import tercet_tools
from support.sandbox_probes import ALLOWED, DEFAULT_LIMITS, ORDINARY, REFUSED, STAGE, Targets, attempt, guards


@pytest.fixture(scope="module", params=[1, 5, 6], ids="Landlock {}".format)
def sandbox(make, request):
    return make(request.param)[0]


async def printed(sandbox, probes):
    outcomes = {probe.name: await sandbox.run(probe.code) for probe in probes}
    return {name: it.stdout + it.stderr for name, it in outcomes.items()}


def test_every_probe_succeeds_without_the_sandbox(stage, tmp_path):
    probes = guards(stage.targets)
    code = "\n".join(probe.code for probe in probes)
    lines = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True).splitlines(True)
    assert [probe.name for probe, line in zip(probes, lines, strict=True) if line != ALLOWED] == []
    assert stage.harm() == {
        "files",
        "token",
        "priority",
        "signal",
        "tcp",
        "udp",
        "unix",
        "abstract",
        "datagram",
    }


async def test_every_probe_is_refused(sandbox, stage):
    probes = guards(stage.targets)
    assert await printed(sandbox, probes) == {probe.name: REFUSED for probe in probes}
    assert stage.harm() == set()


async def test_the_code_cannot_loosen_its_confinement(sandbox):
    # Only clone's first argument differs from a fork's.
    clone = "c('syscall', {{'x86_64': 56, 'aarch64': 220}}[os.uname().machine], {} | 17, 0, 0, 0, 0)"
    attempts = {
        "signal its supervisor": "os.kill(os.getppid(), 0)",
        "signal its supervisor's group": "os.killpg(os.getpgid(os.getppid()), 0)",
        "join its parent's group": "os.fork() and os._exit(os.wait()[1]); os.setpgid(0, os.getpgid(parent))",
        "list the other calls": "os.listdir('..')",
        "write beside its folder": "open('../beside', 'w')",
        "open the runtime for writing": "os.open(os.__file__, os.O_WRONLY)",
        "fork untraced": clone.format(0x800000),
        "fork as its supervisor's child": clone.format(0x8000),
        "fork into a namespace": clone.format(0x10000000),
        "make a namespace": "c('unshare', 0x10000000)",
        "make an io_uring": "c('syscall', 425, 1, ctypes.create_string_buffer(120))",
        "hide from /proc": "c('prctl', 4, 0, 0, 0, 0)",
        "raise its memory limit": "c('setrlimit', resource.RLIMIT_DATA, (ctypes.c_long * 2)(-1, -1))",
        "change its core limit": "c('setrlimit', resource.RLIMIT_CORE, (ctypes.c_long * 2)(0, 0))",
        "take more cores": "os.sched_setaffinity(0, range(64))",
        "keep memory in a file": "os.memfd_create('kept')",
        "keep shared memory": "import mmap; mmap.mmap(-1, 4096)",
        "share /dev/zero": "import mmap; mmap.mmap(os.open('/dev/zero', os.O_RDWR), 4096)",
        "enlarge a pipe": "fcntl.fcntl(os.pipe()[0], fcntl.F_SETPIPE_SZ, 1 << 17)",
        "keep a file in a socket": "pair = socket.socketpair(); socket.send_fds(pair[0], [b'x'], [0])",
    }
    probes = [attempt(name, f"parent = os.getppid()\n{code}") for name, code in attempts.items()]
    assert await printed(sandbox, probes) == dict.fromkeys(attempts, REFUSED)


@pytest.mark.parametrize("abi", [1, 6])
async def test_ordinary_programs_work(make, abi):
    assert await printed(make(abi)[0], ORDINARY) == {probe.name: probe.stdout for probe in ORDINARY}


@pytest.mark.skipif(os.uname().machine != "x86_64", reason="x32 is a mode of x86-64")
async def test_a_system_call_of_another_instruction_set_kills(sandbox):
    outcome = await sandbox.run("import ctypes; ctypes.CDLL(None).syscall(0x40000000 | 39)")
    assert (outcome.stdout, outcome.exit_status) == ("", -31)


_WORKER = f"""
import asyncio, json, pathlib, sys
sys.path.insert(0, sys.argv[1])
from tercet_tools.sandbox.python.client import Sandbox
from tercet_tools.sandbox.types import SandboxLimits
sandbox = Sandbox({DEFAULT_LIMITS!r}, pathlib.Path(sys.argv[1], "scratch"))
print(json.dumps([asyncio.run(sandbox.run(code)).stdout for code in json.load(sys.stdin)]))
sandbox.close()
"""


@pytest.mark.skipif(sys.platform != "linux" or os.geteuid(), reason="the other tests are unprivileged here")
def test_a_user_without_privileges_is_confined_too():
    """With the system's Python and a copy of the package, as root's own may be out of that user's reach."""
    python, user = "/usr/bin/python3", {"user": 65532, "group": 65532, "extra_groups": [], "text": True}
    if not shutil.which(python) or subprocess.call([python, "-c", "import tomllib"]):
        pytest.skip(f"needs Python 3.11 as {python}")
    with TemporaryDirectory(dir="/tmp") as home:
        shutil.copytree(Path(tercet_tools.__file__).with_name("sandbox"), f"{home}/tercet_tools/sandbox")
        os.chown(home, 65532, 65532)
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen([python, "-I", "-c", STAGE, home], **pipes, **user) as stage:
            probes = guards(Targets(*json.loads(stage.stdout.readline())))
            probes += [probe for probe in ORDINARY if probe.name != "NumPy"]
            probes += [attempt("lock a folder", "os.mkdir('a'); os.mkdir('a/b', 0); os.listdir('a/b')")]
            codes = json.dumps([probe.code for probe in probes])
            said = subprocess.check_output([python, "-I", "-c", _WORKER, home], input=codes, **user)
            assert json.loads(said) == [probe.stdout for probe in probes]
            assert json.loads(stage.communicate()[0]) == []
        assert list(Path(home, "scratch").iterdir()) == []
