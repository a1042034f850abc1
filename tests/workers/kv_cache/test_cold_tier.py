"""The cold tier as a stored format: real files, other processes, and what goes wrong on disks."""

import hashlib
import os
import random
import resource
import shutil
import signal
import stat
import subprocess
import sys
import time
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tercet_core.errors import TercetError
from tercet_proto.kv_spec import KvSpec, LayerKv
from tercet_workers.kv_cache import cold_entry
from tercet_workers.kv_cache.cold_entry import ColdMissError, StoredPage
from tercet_workers.kv_cache.cold_store import ColdStore
from tercet_workers.kv_cache.eviction_hints import EvictionHints

SHAPE = KvSpec.dense(layers=3, kv_heads=1, head_size=4)
ALL = range(SHAPE.layers)
COST = 4096
SAMPLE = Path(__file__).parent / "samples" / "cold-v1"
SAMPLE_FORMATS = ["bf16", "f16", "f32"]


def key(number):
    return hashlib.sha256(b"%d" % number).digest()


def page(number, number_format="bf16"):
    return StoredPage(
        number_format, SHAPE, hashlib.shake_128(key(number)).digest(SHAPE.page_bytes(number_format))
    )


def opened(folder, pages=100, hints=None):
    tier = ColdStore(folder, pages * COST, hints or EvictionHints(), lambda key: None, lambda: None)
    tier.refresh()
    return tier


def filled(folder, numbers, pages=100, hints=None):
    tier = opened(folder, pages, hints)
    for number in numbers:
        tier.write(key(number), page(number))
    return tier


def path_of(folder, number):
    return folder / "pages" / key(number).hex()


def files_in(folder):
    return [path.name for path in (folder / "pages").iterdir() if path.name != "ledger"]


def test_the_sample_of_version_1_still_opens(tmp_path):
    """Never write these files again: they stand for what users have on their disks."""
    shutil.copytree(SAMPLE, tmp_path, dirs_exist_ok=True)
    tier = opened(tmp_path)
    assert sorted(tier.keys()) == sorted(map(key, range(3)))
    for number, number_format in enumerate(SAMPLE_FORMATS):
        assert tier.read(key(number), SHAPE, ALL) == page(number, number_format)


@pytest.mark.parametrize("number_format", SAMPLE_FORMATS)
def test_a_page_and_each_of_its_layers_are_read_after_a_restart(tmp_path, number_format):
    written = page(0, number_format)
    assert opened(tmp_path).write(key(0), written)
    tier = opened(tmp_path)
    assert tier.read(key(0), SHAPE, ALL) == written
    for layer in ALL:
        assert tier.read(key(0), SHAPE, range(layer, layer + 1)).data == written.layer(layer)


def test_a_new_entry_has_the_bytes_of_the_sample(tmp_path):
    for number, number_format in enumerate(SAMPLE_FORMATS):
        opened(tmp_path).write(key(number), page(number, number_format))
        assert path_of(tmp_path, number).read_bytes() == path_of(SAMPLE, number).read_bytes()


def test_layers_of_unlike_sizes_are_each_read_and_checked(tmp_path):
    spec = KvSpec((LayerKv(2, 6, 4, window=40), LayerKv.latent(8, 2), LayerKv(1, 4, 4)))
    layers = [hashlib.shake_128(key(size)).digest(2 * 32 * size) for size in (20, 10, 8)]
    opened(tmp_path).write(key(0), written := StoredPage("bf16", spec, b"".join(layers)))
    tier, entry = opened(tmp_path), path_of(tmp_path, 0).read_bytes()
    assert tier.read(key(0), spec, ALL) == written
    assert entry[8:24] == bytes([1, 0, 1, 0, 3, 0, 0, 0]) + bytes(8)
    path_of(tmp_path, 0).write_bytes(entry.replace(layers[1], layers[1][::-1]))
    assert [tier.read(key(0), spec, range(it, it + 1)).data for it in (0, 2)] == layers[::2]
    with pytest.raises(ColdMissError, match="damaged"):
        tier.read(key(0), spec, range(1, 2))


WHOLE = cold_entry.header(key(0), page(0)) + page(0).data


@settings(deadline=None, derandomize=True, database=None)
@given(at=st.integers(0, 80) | st.integers(0, len(WHOLE) - 1), bits=st.integers(0, 255))
def test_no_changed_or_shortened_entry_is_read(at, bits):
    broken = WHOLE[:at] + (bytes([WHOLE[at] ^ bits]) + WHOLE[at + 1 :] if bits else b"")
    with pytest.raises(ColdMissError):
        cold_entry.parse(lambda size, offset: broken[offset : offset + size], key(0), SHAPE, ALL)


def replace_with(make):
    def harm(path, other):
        path.unlink()
        make(path, other)

    return harm


@pytest.mark.parametrize(
    ("harm", "cause"),
    [
        (lambda path, other: path.unlink(), "missing"),
        (lambda path, other: path.write_bytes(b""), "damaged"),
        (lambda path, other: path.write_bytes(WHOLE[:-1]), "damaged"),
        (lambda path, other: path.write_bytes(WHOLE[:8] + b"\2" + WHOLE[9:]), "foreign"),
        (lambda path, other: path.write_bytes(other.read_bytes()), "foreign"),
        (lambda path, other: path.write_text("someone's notes\n" * 20), "foreign"),
        (replace_with(lambda path, other: path.symlink_to(other)), "damaged"),
        (replace_with(lambda path, other: os.mkfifo(path)), "damaged"),
        (replace_with(lambda path, other: path.mkdir()), "damaged"),
    ],
    ids=["gone", "empty", "short", "later version", "another key", "text", "link", "pipe", "folder"],
)
def test_a_harmed_entry_is_a_miss_with_its_cause(tmp_path, harm, cause):
    tier = filled(tmp_path, [0, 1])
    harm(path_of(tmp_path, 0), path_of(tmp_path, 1))
    with pytest.raises(ColdMissError, match=cause):
        tier.read(key(0), SHAPE, ALL)
    tier.discard(key(0))
    assert key(0) not in tier
    assert tier.read(key(1), SHAPE, ALL) == page(1)


def test_an_entry_of_another_shape_is_foreign(tmp_path):
    with pytest.raises(ColdMissError, match="foreign"):
        filled(tmp_path, [0]).read(key(0), KvSpec.dense(1, 3, 4), range(1))


def test_only_its_user_can_look(tmp_path):
    (tmp_path / "pages").mkdir(mode=0o755)
    before = os.umask(0)
    try:
        filled(tmp_path, [0])
    finally:
        os.umask(before)
    paths = [tmp_path / "pages", *(tmp_path / "pages").iterdir()]
    assert [stat.S_IMODE(path.stat().st_mode) for path in paths] == [0o700, 0o600, 0o600]


def test_a_folder_that_cannot_be_made_is_refused_by_name(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(TercetError, match=r"cannot keep the cold KV tier in .*file"):
        opened(tmp_path / "file")


def test_earlier_runs_count_against_the_cap_and_the_oldest_go_first(tmp_path):
    filled(tmp_path, [*range(10), 0])
    tier = filled(tmp_path, [10], pages=4)
    assert sorted(files_in(tmp_path)) == sorted(key(number).hex() for number in (8, 9, 0, 10))
    assert tier.used == 4 * COST


def test_other_files_count_and_are_left_alone(tmp_path):
    opened(tmp_path)
    (tmp_path / "pages" / "notes.txt").write_bytes(bytes(2 * COST))
    filled(tmp_path, range(5), pages=3)
    assert sorted(files_in(tmp_path)) == sorted(["notes.txt", key(4).hex()])


def test_pages_that_a_sequence_waits_for_go_last(tmp_path):
    hints = EvictionHints()
    hints.protect("preempted", [key(1)])
    hints.protect("overflowing", [key(0)], needed=True)
    assert filled(tmp_path, range(6), pages=3, hints=hints).keys() == [key(0), key(1), key(5)]
    assert opened(tmp_path, 1, hints).keys() == [key(0)]


@pytest.mark.parametrize("harm", [shutil.rmtree, lambda pages: (pages / "ledger").write_bytes(b"?")])
def test_it_goes_on_after_its_folder_or_ledger_is_lost(tmp_path, harm):
    tier = filled(tmp_path, range(3), pages=3)
    harm(tmp_path / "pages")
    for number in range(3, 7):
        tier.write(key(number), page(number))
    assert sorted(files_in(tmp_path)) == sorted(key(number).hex() for number in (4, 5, 6))


def write_for_a_minute(folder, seed):
    tier, numbers = opened(Path(folder), pages=20), random.Random(seed)
    print("started", flush=True)
    deadline = time.monotonic() + 60
    while time.monotonic() < deadline:
        number = numbers.randrange(200)
        tier.write(key(number), page(number))


def test_two_writers_keep_one_cap_and_being_killed_harms_nothing(tmp_path):
    numbers = {key(number): number for number in range(200)}
    code = f"import runpy, sys; runpy.run_path({__file__!r})['write_for_a_minute'](*sys.argv[1:])"
    for attempt in range(3):
        writers = [
            subprocess.Popen([sys.executable, "-c", code, tmp_path, f"{attempt} {n}"], stdout=subprocess.PIPE)
            for n in (0, 1)
        ]
        assert all(writer.stdout.readline() for writer in writers)
        time.sleep(0.3)
        for writer in writers:
            writer.kill()
        for writer in writers:
            writer.communicate()
            assert writer.returncode == -signal.SIGKILL
        assert len(files_in(tmp_path)) <= 20
        tier = opened(tmp_path, pages=20)
        assert 10 < len(tier.keys()) == len(files_in(tmp_path)) == tier.used // COST
        for found in tier.keys():  # noqa: SIM118
            assert tier.read(found, SHAPE, ALL) == page(numbers[found])


def test_one_worker_finds_what_another_wrote(tmp_path):
    first, second = opened(tmp_path), opened(tmp_path)
    second.write(key(0), page(0))
    assert not first.write(key(0), page(0))
    second.write(key(1), page(1))
    time.sleep(0.2)
    deadline = time.monotonic() + 30
    while key(1) not in first and time.monotonic() < deadline:
        first.refresh()
    assert first.read(key(1), SHAPE, ALL) == page(1)
    assert first.used == 2 * COST


def test_a_write_that_fails_half_way_leaves_nothing(tmp_path):
    tier, limits = filled(tmp_path, [0]), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(WHOLE) // 2, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            tier.write(key(1), page(1))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (files_in(tmp_path), tier.used) == ([key(0).hex()], COST)
    assert tier.write(key(1), page(1))
