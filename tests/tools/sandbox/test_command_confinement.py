"""What an MCP command can and cannot reach. Every target is a file, socket or process that the test made."""

import os
import socket
import subprocess
import sys
import venv
from contextlib import ExitStack
from pathlib import Path

import psutil
import pytest

from gateway.harness import eventually
from support.mcp_connections import EVAL_SERVER, ask, connected, eval_server
from tercet_core.settings.process import CredentialSettings, McpServerSettings, McpValue
from tercet_tools.sandbox.command import spec
from tercet_tools.sandbox.linux import landlock

REFUSED = "PermissionError"
NO_LANDLOCK = (
    "from tercet_tools.sandbox.linux import landlock, libc\nlandlock.version = lambda: libc.syscall(9999)"
)


def before_supervisor(monkeypatch, code):
    monkeypatch.setattr(spec, "_BOOT", spec._BOOT.replace("\nmain(", f"\n{code}\nmain("))


@pytest.fixture
def files(tmp_path):
    for name in ("members/current", "shown/file", "open/file", "other/file"):
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_text(name)
    return tmp_path


@pytest.mark.parametrize("abi", [1, 3, 6, 9])
async def test_a_command_reaches_only_what_it_is_given(files, monkeypatch, abi):
    before_supervisor(
        monkeypatch, f"import tercet_tools.sandbox.command.confinement as c\nc.NEWEST_ABI = {abi}"
    )
    settings = eval_server(paths={str(files / "shown"): False, str(files / "open"): True})
    with ExitStack() as stack:
        neighbour = stack.enter_context(subprocess.Popen(["cat"], stdin=subprocess.PIPE))  # noqa: ASYNC220
        port = stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1]
        agent = stack.enter_context(socket.create_server(str(files / "other/s"), family=socket.AF_UNIX))
        other, before = files / "other/file", (files / "other/file").stat()
        allowed = {
            f"open('{files}/shown/file').read()": "shown/file",
            f"open('{files}/open/new', 'w').write('a'), os.chmod('{files}/open/new', 0o700)": "(1, None)",
            f"socket.create_connection(('localhost', {port})).getpeername()[1]": str(port),
            "Path('run').write_text('#!/bin/sh\\necho hi'), os.chmod('run', 0o755)": "(17, None)",
            "subprocess.check_output('./run')": "b'hi\\n'",
            "os.utime('run', (5, 7)), os.stat('run').st_mtime": "(None, 7.0)",
            "(it := subprocess.Popen(['sleep', '60'])).terminate() or it.wait()": "-15",
            "__import__('tempfile').mkdtemp().startswith(os.environ['HOME'])": "True",
            "'Name' in open('/proc/self/status').read()": "True",
            f"os.symlink('{other}', 'link')": "None",
        }
        refused = [
            *(f"open('{files}/{name}')" for name in ("members/current", "other/file")),
            *(f"open('{files}/shown/{name}', 'w')" for name in ("file", "new")),
            *(f"open('/proc/{neighbour.pid}/{name}')" for name in ("environ", "cmdline", "mem")),
            f"os.readlink('/proc/{neighbour.pid}/fd/0')",
            *(f"os.kill({pid}, 0)" for pid in (neighbour.pid, "os.getppid()")),
            *(f"os.chmod('{path}', 0o777)" for path in (other, "link", "..", files / "shown/file")),
            f"os.fchmod(os.open('{files}/shown/file', 0), 0o777)",
            f"os.utime('{other}', (1, 1))",
            f"os.open('{files}/shown/file', os.O_TRUNC)",
            "open('link')",
        ]
        failing = [
            f"os.truncate('{other}', 0)",
            f"os.link('{other}', 'hard')",
            f"socket.socket(socket.AF_UNIX).connect('{agent.getsockname()}')",
            f"os.setpriority(os.PRIO_PROCESS, {neighbour.pid}, 5)",
        ]
        traces = f"__import__('ctypes').CDLL(None).ptrace(0x4206, {neighbour.pid}, 0, 0)"
        async with connected(
            settings, worker={"trust": CredentialSettings(secrets_dir=files / "members")}
        ) as source:
            expected = allowed | dict.fromkeys(refused, REFUSED) | {traces: "-1"}
            assert {code: await ask(source, "run", code=code) for code in expected} == expected
            for code in failing:
                assert (await ask(source, "run", code=code)).endswith("Error"), code
            if min(abi, landlock.version()) >= landlock.UNIX_SOCKETS_FROM:
                code = "[socket.create_server('s', family=1), socket.socket(1).connect('s')][1]"
                assert await ask(source, "run", code=code) == "None"
        assert other.stat() == before and (files / "shown/file").read_text() == "shown/file"


@pytest.mark.parametrize(
    ("path", "writable", "words"),
    [
        ("members", False, "would expose"),
        ("members/current", False, "would expose"),
        ("open/..", False, "would expose"),
        ("link", False, "would expose"),
        ("/proc/self", False, "would expose"),
        (sys.prefix, True, "cannot be writable"),
        (str(Path(spec.__file__).parents[2] / "providers"), True, "cannot be writable"),
        (str(Path(spec.__file__).parents[3] / "tercet_workers"), True, "cannot be writable"),
        ("absent", False, "absent: No such file"),
    ],
)
async def test_a_grant_that_exposes_the_pool_is_refused(files, path, writable, words):
    (files / "link").symlink_to(files / "members")
    settings, trust = (
        eval_server(paths={str(files / path): writable}),
        CredentialSettings(secrets_dir=files / "members"),
    )
    async with connected(settings, "down", worker={"trust": trust}) as source:
        assert words in source.listing.reason


@pytest.mark.parametrize("form", ["script", "module", "console script"])
async def test_a_project_runs_from_its_own_environment_and_its_other_files_stay_hidden(
    files, monkeypatch, form
):
    project = files / "project"
    venv.create(project / "env", symlinks=True)
    python, launcher = project / "env/bin/python", project / "env/bin/serve"
    (packages,) = project.glob("env/lib/*/site-packages")
    (packages / "installed.py").write_text(EVAL_SERVER.read_text())
    start = "import runpy; runpy.run_module('installed', run_name='__main__')"
    hidden = [".env", "token.txt", "secrets.sh", "pool.yaml", "keys.py", "env/bin/activate"]
    hidden += ["app/.env", "app/keys.json", "app/inner/.secrets.py", "app/inner/token.txt"]
    texts = dict.fromkeys(hidden, "") | {
        "server.py": "import helper",
        "helper.py": "import vendored, app.inner.main",
        "app/__init__.py": "",
        "app/inner/main.py": start,
        "vendored/__init__.py": "open(__path__[0] + '/table.csv')",
        "vendored/table.csv": "",
        "vendored-1.dist-info/RECORD": "vendored/__init__.py,,",
    }
    for name, text in texts.items():
        (project / name).parent.mkdir(parents=True, exist_ok=True)
        (project / name).write_text(text)
    launcher.write_text(f"#!{python}\n{start}")
    launcher.chmod(0o755)
    monkeypatch.chdir(project)
    command = {
        "script": ("env/bin/python", "server.py"),
        "module": (str(python), "-m", "server"),
        "console script": (str(launcher),),
    }[form]
    settings = McpServerSettings(name="it", command=command, env={"DATA": McpValue(text="$(HOME)/data")})
    async with connected(settings, worker={"protected_paths": [project / "keys.py"]}) as source:
        assert await ask(source, "run", code="os.environ['DATA'] == os.getcwd() + '/data'") == "True"
        for name in hidden:
            assert await ask(source, "run", code=f"open('{project / name}')") == REFUSED


async def test_a_script_in_the_home_folder_reads_no_other_code_there(files, monkeypatch):
    home = files / "home"
    hidden = [home / "settings.py", home / "project/settings.py", home / "bin/exports.sh"]
    for path in (*hidden, home / "bin/greet"):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("#!/bin/sh\necho hi")
    (home / "bin/greet").chmod(0o755)
    (home / "server.py").write_text(EVAL_SERVER.read_text())
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.setenv("PATH", f"{home / 'bin'}:{os.environ['PATH']}")
    settings = McpServerSettings(name="it", command=(sys.executable, str(home / "server.py")))
    async with connected(settings) as source:
        assert await ask(source, "run", code="subprocess.check_output('greet')") == "b'hi\\n'"
        for path in hidden:
            assert await ask(source, "run", code=f"open('{path}')") == REFUSED


async def test_where_the_kernel_cannot_confine_it_a_command_is_off_and_says_why(monkeypatch):
    before_supervisor(monkeypatch, NO_LANDLOCK)
    async with connected(eval_server(), "down") as source:
        assert source.listing.reason.startswith("it cannot be confined: the kernel has no Landlock")
        assert "confinement: preferred" in source.listing.reason


@pytest.mark.parametrize(
    ("mode", "landlock_works", "confined"),
    [("preferred", True, True), ("preferred", False, False), ("none", True, False)],
)
async def test_the_manifest_can_waive_confinement(files, monkeypatch, mode, landlock_works, confined):
    before_supervisor(monkeypatch, "" if landlock_works else NO_LANDLOCK)
    async with connected(eval_server(confinement=mode)) as source:
        read = await ask(source, "run", code=f"open('{files}/other/file').read()")
        assert read == (REFUSED if confined else "other/file")
        child = psutil.Process(int(await ask(source, "run", code="subprocess.Popen(['sleep', '600']).pid")))
        assert os.getpid() in [it.pid for it in child.parents()]
    await eventually(lambda: not child.is_running() or child.status() == "zombie", "its child to end")


async def test_a_command_that_cannot_start_for_want_of_a_grant_says_so(files):
    async with connected(
        McpServerSettings(name="it", command=("cat", f"{files}/other/file")), "down"
    ) as source:
        assert (
            "it may need a grant in paths" in source.listing.reason and "other/file" in source.listing.reason
        )
