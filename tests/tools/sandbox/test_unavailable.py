"""Where code cannot be confined, none runs, and the sandbox says why."""

import errno
import re
import subprocess
import sys
from pathlib import Path

import pytest

import tercet_tools
from support.sandbox_probes import DEFAULT_LIMITS
from tercet_tools.sandbox.python.client import Sandbox
from tercet_tools.sandbox.types import SandboxError

linux = pytest.mark.skipif(sys.platform != "linux", reason="the sandbox needs Linux")

# A filter around the worker stands in for an old kernel or a strict container.
WORKER = """
import pathlib, sys
from tercet_tools.sandbox.python.client import Sandbox
from tercet_core.settings.process import SandboxSettings
from tercet_tools.sandbox.types import SandboxLimits
from tercet_tools.sandbox.linux import libc, seccomp
libc.drop_privileges()
rule = seccomp.SeccompRule(seccomp.fail(int(sys.argv[2])), sys.argv[1])
seccomp.SeccompFilter(seccomp.ALLOW, [rule]).load()
print(Sandbox(SandboxLimits(**dict(SandboxSettings())), pathlib.Path(sys.argv[3])).unavailable)
"""


@linux
@pytest.mark.parametrize(
    ("call", "error", "reason"),
    [
        ("landlock_create_ruleset", errno.ENOSYS, "the kernel has no Landlock"),
        ("landlock_create_ruleset", errno.EOPNOTSUPP, "lsm="),
        ("landlock_create_ruleset", errno.EPERM, "seccomp profile"),
        ("landlock_restrict_self", errno.EPERM, "cannot be confined"),
        ("seccomp", errno.ENOSYS, "seccomp"),
        ("ptrace", errno.EPERM, "ptrace_scope"),
    ],
)
def test_a_missing_feature_is_named(call, error, reason, tmp_path):
    said = subprocess.check_output([sys.executable, "-c", WORKER, call, str(error), tmp_path], text=True)
    assert reason in said
    assert list(tmp_path.iterdir()) == []


async def test_another_system_is_unavailable(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", "darwin")
        sandbox = Sandbox(DEFAULT_LIMITS)
    assert "needs Linux" in sandbox.unavailable
    with pytest.raises(SandboxError, match="needs Linux"):
        await sandbox.run("1")
    sandbox.close()


def test_the_worker_imports_nothing_that_only_linux_has():
    code = "import sys; from tercet_tools.sandbox.python.client import Sandbox; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    ours = {name.rpartition(".")[2] for name in modules if name.startswith("tercet_tools.sandbox.")}
    assert ours == {"python", "client", "scratch", "types", "wire"}


@linux
def test_a_scratch_folder_that_cannot_be_made_is_named(tmp_path):
    (tmp_path / "file").touch()
    assert str(tmp_path / "file") in Sandbox(DEFAULT_LIMITS, tmp_path / "file" / "scratch").unavailable


@linux
def test_a_scratch_folder_that_calls_could_read_is_refused(tmp_path, monkeypatch):
    subprocess.check_call([sys.executable, "-m", "venv", "--without-pip", tmp_path])
    monkeypatch.setattr(sys, "executable", str(tmp_path / "bin/python"))
    (packages,) = tmp_path.glob("lib/*/site-packages")
    assert "which every call can read" in Sandbox(DEFAULT_LIMITS, packages / "scratch").unavailable


def test_it_needs_nothing_that_a_python_for_an_old_c_library_lacks():
    """conda's is built for glibc 2.17. There `closerange` exists, but takes minutes."""
    recent = r"\bos\.(memfd_create|closerange|copy_file_range|getrandom|preadv|pwritev|pidfd_\w+)\b\("
    sources = Path(tercet_tools.__file__).parent.glob("sandbox/**/*.py")
    assert [call for path in sources for call in re.findall(recent, path.read_text())] == []
