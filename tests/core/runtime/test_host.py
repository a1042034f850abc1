"""What a process may use of its machine."""

import os

import pytest

from tercet_core.errors import NotEnoughMemoryError
from tercet_core.models.sizing import MIB
from tercet_core.runtime.host import available_cpus, available_memory, require_memory


def machine(root, cgroup, files):
    for name, text in {
        "proc/self/cgroup": cgroup,
        **{f"sys/fs/cgroup/{n}": t for n, t in files.items()},
    }.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text + "\n")
    return root


def test_too_little_memory_says_how_much_is_needed():
    with pytest.raises(NotEnoughMemoryError, match="need 1,073,741,824 MiB"):
        require_memory(1 << 50)


@pytest.mark.parametrize(
    ("cgroup", "files", "cpus"),
    [
        ("0::/", {"cpu.max": "max 100000"}, 16),
        ("0::/", {"cpu.max": "350000 100000"}, 3),
        ("0::/", {"cpu.max": "10000 100000"}, 1),
        ("0::/pod/app", {"pod/cpu.max": "200000 100000", "pod/app/cpu.max": "max 100000"}, 2),
        (
            "3:cpu,cpuacct:/host/path",
            {"cpu/cpu.cfs_quota_us": "400000", "cpu/cpu.cfs_period_us": "100000"},
            4,
        ),
        ("3:cpu,cpuacct:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 16),
    ],
)
def test_threads_follow_the_cgroup(tmp_path, monkeypatch, cgroup, files, cpus):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(16), raising=False)
    assert available_cpus(machine(tmp_path, cgroup, files)) == cpus


@pytest.mark.parametrize(
    ("cgroup", "files"),
    [
        ("0::/pod/app", {"pod/memory.max": str(MIB), "pod/app/memory.max": "max"}),
        ("4:memory:/app", {"memory/app/memory.limit_in_bytes": str(MIB)}),
    ],
)
def test_memory_follows_the_cgroup(tmp_path, cgroup, files):
    assert available_memory(machine(tmp_path, cgroup, files)) == MIB


def test_a_system_without_cgroups_or_affinity_has_all_of_its_resources(tmp_path, monkeypatch):
    monkeypatch.delattr(os, "sched_getaffinity", raising=False)
    assert available_cpus(tmp_path) == os.cpu_count()
    assert available_memory(tmp_path) > MIB
