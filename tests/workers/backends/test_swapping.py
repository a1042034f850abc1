"""The fused back end with weights that leave memory, and the files that they wait in."""

import dataclasses
import errno
import hashlib
import mmap
import os
import shutil
import stat
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from tercet_core.errors import UnsupportedModelError
from tercet_workers.backends import packed
from tercet_workers.backends.base import Swapping
from tercet_workers.backends.fused import _native, loading
from workers.backends.harness import configure, logprobs_after, open_backend, random_tokens


class Shelf:
    def __init__(self, model, folder):
        self.model, self.folder, self.faults = model, folder, []
        self.expected = self.answer(open_backend(model))

    def open(self, digest=b"a", **settings):
        swapping = Swapping(self.folder, digest, self.faults.append)
        return loading.load(dataclasses.replace(configure(self.model, **settings), swapping=swapping))

    def answer(self, backend):
        return logprobs_after(backend, random_tokens(self.model, 40), [33, 40]).tobytes()

    def check(self, backend):
        assert self.answer(backend) == self.expected
        backend.unload_weights()
        backend.load_weights()
        assert self.answer(backend) == self.expected

    @property
    def files(self):
        return sorted(self.folder.iterdir())


@pytest.fixture
def shelf(checkpoint, tmp_path):
    return Shelf(shutil.copytree(checkpoint("llama"), tmp_path / "model"), tmp_path / "packed")


@pytest.mark.parametrize("weights", ["bf16", "int8"])
def test_mapped_weights_give_the_same_bits(any_model, weights, tmp_path):
    shelf = Shelf(any_model, tmp_path)
    shelf.expected = shelf.answer(open_backend(any_model, weights=weights))
    for _ in range(2):
        shelf.check(shelf.open(weights=weights, threads=2))
    assert (len(shelf.files), shelf.faults) == (1, [])


@pytest.mark.parametrize("weights", ["bf16", "int8"])
def test_mapped_experts_give_the_same_bits(checkpoint, weights, tmp_path):
    test_mapped_weights_give_the_same_bits(checkpoint("ragged-experts"), weights, tmp_path)


def test_pages_outlast_the_weights_and_no_step_runs_without_them(shelf):
    backend = shelf.open()
    shelf.answer(backend)
    page = backend.export_page(1)
    backend.unload_weights()
    assert str(shelf.folder) not in Path("/proc/self/maps").read_text()
    with pytest.raises(RuntimeError, match="not loaded"):
        shelf.answer(backend)
    assert backend.export_page(1) == page


def test_a_file_is_private_and_is_packed_once(shelf, monkeypatch):
    shelf.open()
    assert [stat.S_IMODE(it.stat().st_mode) for it in (shelf.folder, *shelf.files)] == [0o700, 0o600]
    monkeypatch.setattr(_native, "store_rows", None)
    shelf.check(shelf.open())


def test_another_model_format_or_layout_gets_another_file(shelf, monkeypatch):
    shelf.open(), shelf.open(b"b"), shelf.open(weights="int8")
    monkeypatch.setattr(_native, "LAYOUT_VERSION", -1)
    shelf.open()
    assert (len(shelf.files), shelf.faults) == (4, [])


def flip(path):
    with path.open("r+b") as file:
        file.seek(5000)
        byte = file.read(1)[0]
        file.seek(5000)
        file.write(bytes([byte ^ 0x40]))


DAMAGE = {
    "a bit": flip,
    "cut short": lambda path: os.truncate(path, 4096),
    "emptied": lambda path: os.truncate(path, 0),
    "lengthened": lambda path: os.truncate(path, path.stat().st_size + 1),
}


@pytest.mark.parametrize("when", ["stopped", "unloaded", "loaded"])
@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_file_is_packed_again(shelf, damage, when):
    backend = shelf.open()
    (path,) = shelf.files
    sound = path.read_bytes()
    if when != "loaded":
        backend.unload_weights()
    DAMAGE[damage](path)
    if when == "stopped":
        backend = shelf.open()
    elif when == "unloaded":
        backend.load_weights()
    shelf.check(backend)
    assert (path.read_bytes() == sound, shelf.faults) == (True, ["damaged"])


def test_a_sound_file_under_another_name_is_not_trusted(shelf):
    shelf.open()
    (first,) = shelf.files
    shelf.open(b"b")
    first.replace(next(it for it in shelf.files if it != first))
    shelf.check(shelf.open(b"b"))
    assert shelf.faults == ["damaged"]


def test_a_running_worker_does_not_miss_its_folder(shelf):
    backend = shelf.open()
    shutil.rmtree(shelf.folder)
    shelf.check(backend)


def test_a_checkpoint_that_has_changed_is_not_packed_under_the_old_name(shelf):
    backend = shelf.open()
    backend.unload_weights()
    flip(shelf.files[0])
    flip(shelf.model / "model.safetensors")
    with pytest.raises(UnsupportedModelError, match="changed since this worker started"):
        backend.load_weights()
    assert not shelf.files


@pytest.mark.parametrize(
    ("place", "number"),
    [("os.fsync", errno.ENOSPC), ("tercet_workers.backends.packed.make_private", errno.EROFS)],
)
def test_a_disk_that_takes_nothing_fails_no_load_and_is_used_once_it_does(shelf, monkeypatch, place, number):
    def refuse(_):
        raise OSError(number, os.strerror(number))

    with monkeypatch.context() as patch:
        patch.setattr(place, refuse)
        shelf.check(backend := shelf.open())
    assert (list(shelf.folder.glob("*")), shelf.faults) == ([], ["disk", "disk"])
    shelf.check(backend)
    assert len(shelf.files) == 1


def test_a_system_that_cannot_populate_a_mapping_has_its_pages_touched(shelf, monkeypatch):
    monkeypatch.setattr(packed, "_MADV_POPULATE_READ", -1)
    shelf.check(shelf.open())
    assert not shelf.faults


def test_workers_that_start_together_leave_one_file(shelf):
    with ThreadPoolExecutor(6) as pool:
        for backend in list(pool.map(lambda _: shelf.open(), range(6))):
            shelf.check(backend)
    assert (len(shelf.files), shelf.faults) == (1, [])


def test_only_files_that_no_worker_uses_are_swept(shelf):
    backend = shelf.open()
    backend.unload_weights()
    (used,) = shelf.files
    shelf.open(b"old").close()
    used.with_suffix("." + "0" * 16).write_text("of a worker that was killed")
    (other := shelf.folder / "notes").touch()
    packed.sweep(shelf.folder)
    assert set(shelf.files) == {used, other}


def test_resting_changes_no_bit(shelf):
    backend = open_backend(shelf.model, threads=2)
    for _ in range(2):
        assert shelf.answer(backend) == shelf.expected
        backend.rest()


def lent_model(folder, **settings):
    config = dataclasses.replace(configure(folder, **settings), swapping=Swapping(folder, b""))
    return loading._allocate(config, "portable"), loading.read_checkpoint(config.weight_files, config.shape)


def test_memory_that_cannot_hold_the_matrices_is_refused(shelf):
    model, _ = lent_model(shelf.model)
    size, rows = _native.matrix_bytes(model), np.zeros((1, 64), np.uint16)
    for wrong in (packed.blank(size - 1), memoryview(packed.blank(size + 1))[1:]):
        with pytest.raises(ValueError, match="aligned bytes"):
            _native.lend(model, wrong)
    for unwritable in (None, mmap.mmap(-1, size, prot=mmap.PROT_READ)):
        _native.lend(model, unwritable)
        with pytest.raises(ValueError, match="does not fit"):
            _native.store_rows(model, "q_proj", 0, 0, rows)


@pytest.mark.parametrize(
    ("name", "weights", "known"),
    [
        ("ragged", "bf16", "7ec0849d94361d62"),
        ("ragged", "int8", "05c97a305e670e66"),
        ("ragged-experts", "bf16", "53b3fcc73b04aafd"),
        ("ragged-experts", "int8", "29fbe7dbbe8185ef"),
    ],
)
def test_the_layout_does_not_change_without_its_version(checkpoint, name, weights, known):
    model, stored = lent_model(checkpoint(name), weights=weights)
    _native.lend(model, matrices := packed.blank(_native.matrix_bytes(model)))
    by_name = sorted((it for it in stored if len(it.tensor.shape) == 2), key=lambda it: it.tensor.name)
    for number, it in enumerate(by_name):
        values = (np.arange(np.prod(it.tensor.shape)) * 7 + number) % 1021 + 0x3C00
        _native.store_rows(model, it.module, it.layer or 0, 0, values.astype(np.uint16), it.expert or 0)
    assert (_native.LAYOUT_VERSION, hashlib.sha256(matrices).hexdigest()[:16]) == (1, known)
