"""The row that sets a step beside the memory's bandwidth: both sides must count the bytes that they read."""

import os
import sys
from dataclasses import replace

import pytest

from compare import step
from compare.bandwidth import PATTERNS, PIECE, BandwidthProbe, ReadPattern
from compare.run import BenchRun, RowError
from support.processes import SMOL
from tercet_core.models.engine_shape import read_shape
from tercet_core.models.files import fetch_model
from tercet_core.shape import Experts

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the comparison needs Linux")


def test_the_probe_reads_every_byte_or_gives_no_rate():
    probe = BandwidthProbe(sorted(os.sched_getaffinity(0))[:2], size=3 * PIECE + 5)
    assert all(probe.rate(pattern) > 0 for pattern in PATTERNS)
    with pytest.raises(RowError, match="did not read its whole buffer"):
        probe.rate(ReadPattern(streams=5, ahead=0))


def test_a_step_reads_only_the_experts_that_it_chooses():
    dense, case = read_shape(fetch_model(SMOL, weights=False)), step.StepCase(1, 64, 1)
    sparse = replace(dense, experts=Experts(count=16, chosen=2, size=dense.mlp_size // 2))
    routers = 2 * dense.layers * 16 * dense.hidden_size
    assert step.bytes_read(sparse, case) == step.bytes_read(dense, case) + routers


def test_a_step_reads_the_checkpoint_and_its_kv(tmp_path):
    folder = fetch_model(SMOL, weights=True)
    shallow, deep = step.measure(BenchRun(SMOL.source, folder, tmp_path, quick=True))
    checkpoint = (folder / "model.safetensors").stat().st_size
    kv_per_token = 30 * 2 * 3 * 64 * 2
    for finding in shallow, deep:
        expected = checkpoint + finding.details["depth"] * kv_per_token
        assert finding.details["bytes_per_step"] == pytest.approx(expected, rel=0.001)
        assert finding.ratio == pytest.approx(finding.value / finding.peer_value)
    assert (shallow.target.bound, deep.target) == (0.85, None)
