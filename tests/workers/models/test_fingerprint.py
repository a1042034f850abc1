import hashlib
import os
from pathlib import Path

import pytest

from support.processes import SMOL
from tercet_core.errors import ModelNotFoundError
from tercet_core.models.files import fetch_model, weight_files
from tercet_workers.models import fingerprint
from tercet_workers.models.fingerprint import fingerprint_files


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.utils._cache_assets.HF_ASSETS_CACHE", str(tmp_path / "assets"))
    config, weights = tmp_path / "config.json", tmp_path / "model.safetensors"
    config.write_text("{}")
    weights.write_bytes(b"first")
    return config, [weights]


@pytest.fixture
def hashed(monkeypatch):
    """The names of the files that are read to hash them."""
    names, file_digest = [], hashlib.file_digest

    def counting(file, algorithm):
        names.append(Path(file.name).name)
        return file_digest(file, algorithm)

    monkeypatch.setattr(hashlib, "file_digest", counting)
    return names


def test_new_weights_under_the_same_name_size_and_time_are_noticed(files):
    before, stat = fingerprint_files(*files, "bf16"), files[1][0].stat()
    files[1][0].write_bytes(b"other")
    os.utime(files[1][0], ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert fingerprint_files(*files, "bf16") != before


def test_the_config_and_the_weight_format_count(files):
    seen = {fingerprint_files(*files, "bf16"), fingerprint_files(*files, "int8")}
    files[0].write_text('{"rope_theta": 1}')
    assert len(seen | {fingerprint_files(*files, "bf16")}) == 3


def test_weights_are_hashed_once(files, hashed, monkeypatch):
    monkeypatch.setattr(fingerprint, "_STABLE_SECONDS", -1)
    assert fingerprint_files(*files, "bf16") == fingerprint_files(*files, "bf16")
    assert hashed.count("model.safetensors") == 1


def test_a_hub_snapshot_needs_no_hashing_and_equals_a_plain_copy(files, hashed):
    folder = fetch_model(SMOL, weights=True)
    (link,) = weight_files(folder)
    from_hub = fingerprint_files(folder / "config.json", [link], "bf16")
    assert hashed == ["config.json"]
    assert fingerprint_files(folder / "config.json", [link.resolve()], "bf16") == from_hub


def test_an_unreadable_file_is_named(files):
    files[1][0].unlink()
    with pytest.raises(ModelNotFoundError, match=r"cannot read .*model\.safetensors"):
        fingerprint_files(*files, "bf16")
