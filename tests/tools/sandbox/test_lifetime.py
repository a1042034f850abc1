"""Nothing outlives a call, calls do not meet, and the sandbox outlasts its own processes."""

import asyncio
import os
import sys
from contextlib import suppress

import grpc
import psutil
import pytest

from support.sandbox_probes import REFUSED, attempt
from tercet_tools.sandbox.types import SandboxError

# It leaves a daemon in a session of its own, tells the test who is running, and waits for the test's word.
LINGERING = """
import os, time
reader, writer = os.pipe()
if os.fork() == 0:
    os.setsid()
    os.fork() and os._exit(0)
    os.write(writer, b"%d" % os.getpid())
    time.sleep(60)
    os._exit(0)
open("part", "w").write(f"{os.getppid()} {os.getpid()} {os.read(reader, 20).decode()}")
os.rename("part", "pids")
while not os.path.exists("go"):
    time.sleep(0.01)
"""

WORKER = """
import asyncio, pathlib, sys
from tercet_tools.sandbox.python.client import Sandbox
from tercet_core.settings.process import SandboxSettings
from tercet_tools.sandbox.types import SandboxLimits
asyncio.run(Sandbox(SandboxLimits(**dict(SandboxSettings())), pathlib.Path(sys.argv[1])).run(sys.argv[2]))
"""


async def until(condition):
    async with asyncio.timeout(30):
        while not (found := condition()):  # noqa: ASYNC110
            await asyncio.sleep(0.01)
    return found


def running(*processes):
    found = []
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                found.append(process)
    return found


class Lingering:
    @classmethod
    async def found_in(cls, scratch):
        self, (pids,) = cls(), await until(lambda: list(scratch.glob("*/pids")))
        self.supervisor, *self.code = (psutil.Process(int(it)) for it in pids.read_text().split())
        self.launcher, self.folder = self.supervisor.parent(), pids.parent
        assert len(running(*self.code)) == 2
        return self

    def finish(self):
        (self.folder / "go").touch()

    def is_gone(self):
        return not running(*self.code) and not self.folder.exists()


@pytest.fixture(scope="module")
def shared(make):
    return make()


async def linger(sandbox, scratch):
    call = asyncio.create_task(sandbox.run(LINGERING))
    return call, await Lingering.found_in(scratch)


async def test_nothing_outlives_a_call_that_ends(shared):
    call, it = await linger(*shared)
    it.finish()
    assert (await call).exit_status == 0
    assert it.is_gone()


async def test_nothing_outlives_a_cancelled_call(shared):
    call, it = await linger(*shared)
    call.cancel()
    with pytest.raises(asyncio.CancelledError):
        await call
    assert it.is_gone()


async def test_a_call_can_be_cancelled_at_any_moment(shared):
    sandbox, scratch = shared
    for step in range(20):
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(sandbox.run(LINGERING), step / 1000)
        assert list(scratch.iterdir()) == []


async def test_nothing_outlives_its_supervisor(shared):
    call, it = await linger(*shared)
    it.supervisor.kill()
    with pytest.raises(SandboxError, match="died"):
        await call
    await until(it.is_gone)
    assert (await shared[0].run("1")).stdout == "1\n"


async def test_a_killed_launcher_is_replaced_and_its_calls_finish(shared):
    call, it = await linger(*shared)
    it.launcher.kill()
    await until(lambda: not running(it.launcher))
    outcomes = await asyncio.gather(*(shared[0].run(str(number)) for number in range(3)))
    assert [outcome.stdout for outcome in outcomes] == ["0\n", "1\n", "2\n"]
    it.finish()
    assert (await call).exit_status == 0
    assert it.is_gone()


async def test_closing_stops_the_calls(make):
    sandbox, scratch = make()
    call, it = await linger(sandbox, scratch)
    sandbox.close()
    assert it.is_gone()
    assert not running(it.launcher)
    with pytest.raises(SandboxError, match="stopped"):
        await call
    with pytest.raises(SandboxError, match="closed"):
        await sandbox.run("1")


@pytest.mark.usefixtures("make")
async def test_nothing_outlives_a_killed_worker(tmp_path):
    worker = await asyncio.create_subprocess_exec(sys.executable, "-c", WORKER, tmp_path, LINGERING)
    it = await Lingering.found_in(tmp_path)
    worker.kill()
    await worker.wait()
    await until(lambda: it.is_gone() and not running(it.supervisor, it.launcher))


async def test_a_new_worker_removes_only_abandoned_folders(shared):
    call, it = await linger(*shared)
    abandoned, other = shared[1] / f"tercet-call-{'0' * 32}", shared[1] / "other"
    (abandoned / "inner").mkdir(parents=True)
    other.mkdir()
    worker = await asyncio.create_subprocess_exec(sys.executable, "-c", WORKER, shared[1], "")
    assert await worker.wait() == 0
    assert set(shared[1].iterdir()) == {it.folder, other}
    other.rmdir()
    it.finish()
    assert (await call).exit_status == 0


async def test_clearing_up_follows_no_link(shared, tmp_path):
    (tmp_path / "kept").touch()
    outcome = await shared[0].run(f"import os; os.mkdir('a'); os.symlink({str(tmp_path)!r}, 'a/out')")
    assert outcome.exit_status == 0
    assert (tmp_path / "kept").exists()
    assert list(shared[1].iterdir()) == []


@pytest.mark.parametrize("abi", [1, 6])
async def test_a_call_cannot_reach_another(make, abi):
    sandbox, scratch = make(abi)
    call, it = await linger(sandbox, scratch)
    for code in (
        f"open('{it.folder}/pids')",
        f"open('{it.folder}/go', 'w')",
        f"os.listdir('{it.folder}')",
        f"open('/proc/{it.code[0].pid}/cwd/pids')",
        f"open('/proc/{it.code[0].pid}/fd/1', 'w')",
        f"os.kill({it.code[0].pid}, 9)",
        f"os.killpg({it.code[0].pid}, 9)",
    ):
        assert (await sandbox.run(attempt("", code).code)).stdout == REFUSED, code
    it.finish()
    assert await call == ("", "", 0, None)


async def test_the_codes_memory_holds_nothing_of_the_workers_or_of_an_earlier_call(make, monkeypatch):
    variable, earlier, own = (os.urandom(16).hex() for _ in range(3))
    monkeypatch.setenv("TERCET_TEST_TOKEN", variable)
    sandbox, scratch = make()
    await sandbox.run(f"{earlier!r}")
    call = asyncio.create_task(sandbox.run(f"{own!r}{LINGERING}"))
    it = await Lingering.found_in(scratch)
    memory = _writable_memory(it.code[0].pid)
    it.finish()
    await call
    assert [word.encode() in memory for word in (own, variable, earlier)] == [True, False, False]


def _writable_memory(pid):
    found = bytearray()
    with open(f"/proc/{pid}/maps") as maps, open(f"/proc/{pid}/mem", "rb", 0) as memory:  # noqa: PTH123
        for span, rights, *_ in map(str.split, maps):
            if rights.startswith("rw"):
                start, end = (int(it, 16) for it in span.split("-"))
                found += os.pread(memory.fileno(), end - start, start)
    return found


async def test_many_calls_finish_beside_live_grpc_calls(shared):
    sandbox, scratch = shared

    async def handle(code, _):
        return (await sandbox.run(code.decode())).stdout.encode()

    server = grpc.aio.server()
    methods = {"Run": grpc.unary_unary_rpc_method_handler(handle)}
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("test", methods)])
    port = server.add_insecure_port("127.0.0.1:0")
    await server.start()
    try:
        async with grpc.aio.insecure_channel(f"127.0.0.1:{port}") as channel:
            run = channel.unary_unary("/test/Run")
            waiting = run(LINGERING.encode())
            it = await Lingering.found_in(scratch)
            it.launcher.kill()  # So that one starts beside gRPC too.
            await until(lambda: not running(it.launcher))
            code = b"import os; open('%d', 'x'); print(*os.listdir())"
            answers = await asyncio.gather(*(run(code % number) for number in range(60)))
            it.finish()
            await waiting
    finally:
        await server.stop(None)
    assert answers == [b"%d\n" % number for number in range(60)]
    assert list(scratch.iterdir()) == []
