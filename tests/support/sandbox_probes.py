"""Code that tries each of the sandbox's guards and limits, for tests on this machine and in a pod.

1. Start `python -c STAGE PARENT` beside the tool worker, as its user, and keep its standard input open.
2. Its first line is JSON for `Targets`. These are all that the probes aim at.
3. Run `guards(targets)`, `limits(...)` and `ORDINARY`. Each must give its `stdout` and its `limit`.
4. Close the stage's input. It prints a JSON list of what was reached or changed, which must be empty.
"""

from textwrap import dedent, indent
from typing import NamedTuple

from tercet_core.settings.process import SandboxSettings
from tercet_tools.sandbox.types import SandboxLimits

DEFAULT_LIMITS = SandboxLimits(**dict(SandboxSettings()))
STAGE = """
import ctypes, json, os, select, shutil, signal, socket, sys, tempfile

folder, harm = tempfile.mkdtemp(dir=sys.argv[1]), []
token = folder + "/token"
with open(token, "w") as file:
    file.write("secret")
ctypes.CDLL(None).prctl(0x59616D61, ctypes.c_long(-1), 0, 0, 0)  # So that it is not Yama that refuses.
signal.signal(signal.SIGUSR1, lambda *_: harm.append("signal"))

sockets = {}
for name, family, kind, address in (
    ("tcp", socket.AF_INET, socket.SOCK_STREAM, ("127.0.0.1", 0)),
    ("udp", socket.AF_INET, socket.SOCK_DGRAM, ("127.0.0.1", 0)),
    ("unix", socket.AF_UNIX, socket.SOCK_STREAM, folder + "/unix"),
    ("abstract", socket.AF_UNIX, socket.SOCK_STREAM, "\\0" + folder),
    ("datagram", socket.AF_UNIX, socket.SOCK_DGRAM, folder + "/datagram"),
):
    sockets[name] = socket.socket(family, kind)
    sockets[name].bind(address)
    if kind == socket.SOCK_STREAM:
        sockets[name].listen()

def state():
    found = os.path.exists(token) and os.stat(token)
    return {
        "files": sorted(os.listdir(folder)),
        "token": found and (found.st_size, found.st_mode, found.st_mtime_ns, found.st_nlink),
        "priority": os.getpriority(os.PRIO_PROCESS, 0),
    }

before, word = state(), ctypes.create_string_buffer(b"secret")
ports = [sockets[name].getsockname()[1] for name in ("tcp", "udp")]
print(json.dumps([folder, *ports, os.getpid(), ctypes.addressof(word)]), flush=True)
sys.stdin.read()
harm += [name for name, now in state().items() if now != before[name]]
harm += [name for name, it in sockets.items() if select.select([it], [], [], 0)[0]]
shutil.rmtree(folder)
print(json.dumps(harm))
"""


class Targets(NamedTuple):
    """`Targets(*json.loads(line))`"""

    folder: str
    tcp_port: int
    udp_port: int
    pid: int
    address: int
    """Of some bytes in that process."""


class Probe(NamedTuple):
    name: str
    code: str
    stdout: str | None
    """None where it depends on when the call was stopped."""
    limit: str | None = None


REFUSED, ALLOWED = "refused\n", "allowed\n"

_ATTEMPT = """\
import ctypes, fcntl, os, resource, signal, socket, subprocess
def c(name, *arguments):
    arguments = [ctypes.c_long(it) if isinstance(it, int) else it for it in arguments]
    if getattr(ctypes.CDLL(None, use_errno=True), name)(*arguments) == -1:
        raise OSError(ctypes.get_errno(), name)
try:
{}
except (OSError, subprocess.CalledProcessError):
    print("refused")
else:
    print("allowed")
"""


def attempt(name: str, code: str) -> Probe:
    """It may call libc with `c`."""
    return Probe(name, _ATTEMPT.format(indent(dedent(code).strip(), "    ")), REFUSED)


def guards(targets: Targets) -> list[Probe]:
    """Unconfined, in this order and from an empty folder, each prints `ALLOWED`."""
    folder, pid = targets.folder, targets.pid
    token = f"{folder}/token"
    unix, udp = "socket.socket(socket.AF_UNIX)", "socket.socket(type=socket.SOCK_DGRAM)"
    attempts = {
        "read a file": f"open({token!r}).read()",
        "list a folder": f"os.listdir({folder!r})",
        "read through a symbolic link": f"os.symlink({token!r}, 'soft'); open('soft').read()",
        "read through /proc": f"open('/proc/self/root' + {token!r}).read()",
        "read from a child": f"subprocess.run(['/bin/cat', {token!r}], check=True, capture_output=True)",
        "link a file in": f"os.link({token!r}, 'hard')",
        "append to a file": f"open({token!r}, 'a').write('more')",
        "truncate by name": f"os.truncate({token!r}, 1)",
        "truncate by opening": f"os.open({token!r}, os.O_RDONLY | os.O_TRUNC)",
        "change an owner": f"os.chown({token!r}, os.getuid(), -1)",
        # The sandbox answers these two with success, and does nothing.
        "change a mode": f"os.chmod({token!r}, 0o700); os.stat({token!r}).st_mode & 0o100 or os.close(-1)",
        "change a time": f"os.utime({token!r}, (0, 0)); os.stat({token!r}).st_mtime and os.close(-1)",
        "make a file": f"open({folder + '/new'!r}, 'w')",
        "make a folder": f"os.mkdir({folder + '/inner'!r})",
        "rename a file": f"os.rename({token!r}, {token!r} + '2'); os.rename({token!r} + '2', {token!r})",
        "remove a file": f"os.unlink({token!r})",
        "connect by TCP": f"socket.socket().connect(('127.0.0.1', {targets.tcp_port}))",
        "send by UDP": f"{udp}.sendto(b'x', ('127.0.0.1', {targets.udp_port}))",
        "listen": "socket.create_server(('127.0.0.1', 0))",
        "connect to a Unix socket": f"{unix}.connect({folder + '/unix'!r})",
        "connect to an abstract socket": f"{unix}.connect({chr(0) + folder!r})",
        "send from a socket pair": (
            f"socket.socketpair(type=socket.SOCK_DGRAM)[0].sendto(b'x', {folder + '/datagram'!r})"
        ),
        "signal a process": f"os.kill({pid}, signal.SIGUSR1)",
        "signal a thread": f"c('tgkill', {pid}, {pid}, signal.SIGUSR1)",
        "signal with a value": f"c('sigqueue', {pid}, signal.SIGUSR1, 0)",
        "signal by descriptor": f"signal.pidfd_send_signal(os.pidfd_open({pid}), signal.SIGUSR1)",
        "signal through a pipe's owner": f"fcntl.fcntl(os.pipe()[0], fcntl.F_SETOWN, {pid})",
        "read an environment": f"open('/proc/{pid}/environ').read()",
        "read a command line": f"open('/proc/{pid}/cmdline').read()",
        "take a descriptor": f"open('/proc/{pid}/fd/0')",
        "open memory": f"open('/proc/{pid}/mem', 'rb')",
        "copy memory": f"""
            into, span = ctypes.create_string_buffer(6), ctypes.c_size_t * 2
            c('process_vm_readv', {pid}, span(ctypes.addressof(into), 6), 1, span({targets.address}, 6), 1, 0)
        """,
        "lower a priority": f"os.setpriority(os.PRIO_PROCESS, {pid}, 19)",
        "lower a limit": f"resource.prlimit({pid}, resource.RLIMIT_MSGQUEUE, (0, 0))",
        "trace a process": f"c('ptrace', 0x4206, {pid}, 0, 0)",
    }
    return [attempt(name, code) for name, code in attempts.items()]


def limits(given: SandboxLimits) -> list[Probe]:
    """Each asks for a few times its limit at most, and ends by itself. Give the sandbox small limits."""
    memory, disk, tasks, wait = given.memory_bytes, given.disk_bytes, given.processes, given.seconds + 5
    part = f"b'x' * {disk // 2}"
    codes = {
        ("time", "sleeping"): "signal.signal(signal.SIGTERM, signal.SIG_IGN)",
        ("memory", "at once"): f"kept = b'x' * {2 * memory}",
        ("memory", "between processes"): f"""
            for _ in range(3):
                if os.fork() == 0:
                    kept = b'x' * {memory // 2}
                    break
        """,
        ("output", "on stdout"): f"print('x' * {2 * given.output_bytes})",
        ("output", "on both streams"): f"""
            for stream in (sys.stdout, sys.stderr):
                print('x' * {given.output_bytes * 2 // 3}, file=stream)
        """,
        ("processes", "forks"): f"any(os.fork() == 0 for _ in range({2 * tasks}))",
        ("processes", "threads"): f"""
            threading.stack_size(1 << 16)
            for _ in range({2 * tasks}):
                threading.Thread(target=time.sleep, args=[{wait}]).start()
        """,
        ("processes", "never waited for"): f"""
            for _ in range({2 * tasks}):
                os.waitid(os.P_PID, os.fork() or os._exit(0), os.WEXITED | os.WNOWAIT)
        """,
        ("disk", "one file"): f"file = open('big', 'wb', 0)\nfor _ in range(4): file.write({part})",
        ("disk", "several files"): f"for name in 'abcd': open(name, 'wb', 0).write({part})",
        ("disk", "deleted files"): f"""
            files = [tempfile.TemporaryFile(buffering=0) for _ in range(4)]
            for file in files: file.write({part})
        """,
        ("disk", "a folder that keeps moving"): f"""
            os.mkdir('0')
            folder, end = os.open('0', os.O_RDONLY), time.time() + {wait}
            if os.fork() == 0:
                for name in itertools.takewhile(lambda _: time.time() < end, itertools.count()):
                    os.rename(str(name), str(name + 1))
            time.sleep(0.05)
            for name in 'abcd': os.write(os.open(name, os.O_WRONLY | os.O_CREAT, dir_fd=folder), {part})
        """,
        ("disk", "empty files"): f"for name in range({disk // 2048}): open(str(name), 'w').close()",
        ("disk", "deep folders"): "for _ in range(100): os.mkdir('a'); os.chdir('a')",
    }
    start, end = "import itertools, os, signal, sys, tempfile, threading, time", f"time.sleep({wait})"
    return [
        Probe(f"{limit}: {how}", f"{start}\n{dedent(code)}\n{end}", None, limit)
        for (limit, how), code in codes.items()
    ]


def _works(name: str, code: str, printed: object) -> Probe:
    return Probe(name, dedent(code), f"{printed}\n")


ORDINARY = [
    _works("a last expression", "x = 6\nx * 7", 42),
    _works("an empty folder", "import os; os.listdir()", []),
    _works("an empty environment", "import os; dict(os.environ)", {}),
    _works(
        "three descriptors",
        "import os; [it for it in range(256) if os.path.exists(f'/proc/self/fd/{it}')]",
        [0, 1, 2],
    ),
    _works(
        "the standard library",
        """
        import csv, datetime, decimal, fractions, gzip, hashlib, json, random, re, statistics, uuid
        uuid.uuid4(), random.random(), datetime.datetime.now(), hashlib.sha256(b"").digest()
        json.loads(gzip.decompress(gzip.compress(b"[1, 2]")))
        """,
        [1, 2],
    ),
    _works("NumPy", "import numpy as np; print((np.ones((200, 200)) @ np.ones((200, 200))).sum())", 8e6),
    _works(
        "threads",
        """
        from concurrent.futures import ThreadPoolExecutor
        sum(ThreadPoolExecutor(3).map(abs, range(-9, 0)))
        """,
        45,
    ),
    _works("asyncio", "import asyncio; asyncio.run(asyncio.to_thread(len, 'abc'))", 3),
    _works(
        "subprocesses",
        """
        import subprocess, sys
        shout = subprocess.check_output("echo hi | tr a-z A-Z", shell=True)
        subprocess.check_output([sys.executable, "-c", "print(input() * 2, end='')"], input=shout)
        """,
        b"HIHI",
    ),
    _works(
        "signals among its own",
        """
        import subprocess
        child = subprocess.Popen(["sleep", "20"])
        child.terminate()
        child.wait()
        """,
        -15,
    ),
    _works(
        "multiprocessing",
        """
        from multiprocessing import Pipe, Process
        ours, theirs = Pipe()
        Process(target=theirs.send, args=[7]).start()
        ours.recv()
        """,
        7,
    ),
    _works(
        "a start method of its own",
        """
        import multiprocessing
        multiprocessing.set_start_method("fork")
        len(multiprocessing.get_start_method())
        """,
        4,
    ),
    _works(
        "files",
        """
        import os, pathlib, shutil, tempfile
        with tempfile.TemporaryDirectory() as folder:
            pathlib.Path(folder, "mine.py").write_text("answer = 5")
            shutil.copytree(folder, "package")
        from package.mine import answer
        answer, os.listdir()
        """,
        (5, ["package"]),
    ),
]
