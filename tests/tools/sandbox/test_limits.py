"""How much a call may use, and what it reports."""

from dataclasses import asdict, replace
from random import Random

import pytest

from support.sandbox_probes import DEFAULT_LIMITS, limits
from tercet_tools.sandbox.python.usage import STDERR, STDOUT, OutputBuffer
from tercet_tools.sandbox.types import SandboxResult

SMALL = replace(DEFAULT_LIMITS, memory_bytes=64 << 20, output_bytes=1024, processes=8, disk_bytes=1 << 20)


@pytest.fixture(scope="module")
def small(make):
    return make(**asdict(SMALL))


@pytest.fixture(scope="module")
def sandbox(make):
    return make()[0]


def test_the_defaults():
    assert replace(DEFAULT_LIMITS, seconds=30, memory_bytes=2**30, output_bytes=2**16) == DEFAULT_LIMITS


@pytest.mark.parametrize("probe", [it for it in limits(SMALL) if it.limit != "time"], ids=lambda it: it.name)
async def test_a_call_is_stopped_at_a_limit(small, probe):
    sandbox, scratch = small
    outcome = await sandbox.run(probe.code)
    assert outcome.limit == probe.limit
    assert outcome.exit_status != 0
    assert len(outcome.stdout + outcome.stderr) <= SMALL.output_bytes
    assert list(scratch.iterdir()) == []


async def test_time_runs_out_whatever_the_code_does(make):
    sandbox, _ = make(seconds=0.3)
    spinning = "import time\nend = time.time() + 20\nwhile time.time() < end: pass"
    for code in (limits(SMALL)[0].code, spinning, "import os; os.kill(os.getpid(), 19)"):
        assert await sandbox.run(code) == SandboxResult("", "", -9, "time")


@pytest.mark.parametrize(
    "code",
    [
        "print('x' * 1023)",
        "open('file', 'wb').write(b'x' * 900_000); os.link('file', 'again')",
        "kept = b'x' * (30 << 20)\nfor _ in range(3): os.fork() or (time.sleep(9), os._exit(0))",
        "for _ in range(7): os.fork() or (time.sleep(9), os._exit(0))",
        "for _ in range(30): os.waitpid(os.fork() or os._exit(0), 0)",
        "for _ in range(30): thread = threading.Thread(); thread.start(); thread.join(); time.sleep(0.005)",
    ],
    ids=["output", "linked file", "shared pages", "processes", "processes in turn", "threads in turn"],
)
async def test_a_call_may_use_what_it_is_given(small, code):
    outcome = await small[0].run(f"import os, threading, time\n{code}\ntime.sleep(0.1)")
    assert (outcome.stderr, outcome.exit_status, outcome.limit) == ("", 0, None)


async def test_being_measured_does_not_disturb_the_code(small):
    code = """
import asyncio, subprocess
child = subprocess.Popen("sleep 0.3; head -c 20000000 /dev/zero | wc -c", shell=True)
asyncio.run(asyncio.sleep(0.3))
child.wait()
"""
    assert await small[0].run(code) == SandboxResult("20000000\n0\n", "", 0, None)


async def test_a_file_that_is_only_mapped_does_not_escape_the_disk_limit(small):
    code = """
import ctypes, os, time
file = os.open("file", os.O_RDWR | os.O_CREAT)
os.write(file, b"x" * 4096)
ctypes.CDLL(None).mmap(None, 4096, 1, 1, file, None)
os.close(file), os.unlink("file"), time.sleep(20)
"""
    assert (await small[0].run(code)).limit == "disk"


async def test_a_stopped_call_keeps_what_it_printed(small):
    outcome = await small[0].run(
        "import os\nprint('so far')\nfor _ in range(4): os.fork()\nos.read(os.pipe()[0], 1)"
    )
    assert outcome == SandboxResult("so far\n", "", -9, "processes")


@pytest.mark.parametrize(
    ("code", "stdout", "stderr", "status"),
    [
        ("", "", "", 0),
        ("1\n'é'", "'é'\n", "", 0),
        ("print(1)\nNone", "1\n", "", 0),
        ("for it in range(3): it", "", "", 0),
        ("__name__", "'__main__'\n", "", 0),
        ("import sys; sys.stdin.read()", "''\n", "", 0),
        ("import os; _ = os.write(1, b'\\xff')", "\ufffd", "", 0),
        ("import threading; threading.Timer(0.05, print, ['late']).start()", "late\n", "", 0),
        ("print(end='part'); raise SystemExit(3)", "part", "", 3),
        ("raise SystemExit('why')", "", "why\n", 1),
        ("import os; os.abort()", "", "", -6),
        (f"len('{'x' * 2**20}')", "1048576\n", "", 0),
    ],
    ids=lambda it: str(it)[:20],
)
async def test_the_outcome_is_as_at_a_prompt(sandbox, code, stdout, stderr, status):
    assert await sandbox.run(code) == SandboxResult(stdout, stderr, status, None)


@pytest.mark.parametrize(
    ("code", "shown"),
    [
        ("x = 0\n1 / x", "line 2, in <module>\n    1 / x"),
        ("def", "SyntaxError"),
        ("\0", "null"),
        ("'\ud800'", "utf-8"),
    ],
    ids=["exception", "syntax", "null", "surrogate"],
)
async def test_an_error_shows_only_the_codes_own_frames(sandbox, code, shown):
    outcome = await sandbox.run(code)
    assert (outcome.exit_status, outcome.limit) == (1, None)
    assert shown in outcome.stderr
    assert "tercet" not in outcome.stderr


def test_output_is_cut_between_characters():
    random = Random(0)
    for _ in range(300):
        output, whole = OutputBuffer(most := random.randrange(30)), ["", ""]
        for _ in range(random.randrange(6)):
            stream, text = random.choice([STDOUT, STDERR]), "".join(random.choices("aé語🙂", k=3))
            output.add(stream, text.encode())
            whole[stream] += text
        kept = [output.text(STDOUT), output.text(STDERR)]
        assert output.overflowed == (len("".join(whole).encode()) > most)
        assert most - 4 < len("".join(kept).encode()) <= most if output.overflowed else kept == whole
        assert all(map(str.startswith, whole, kept))
