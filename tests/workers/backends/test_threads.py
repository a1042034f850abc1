"""The threads of a back end: how many there are, and that they sleep and end."""

import sys
import time
from pathlib import Path

import pytest

from tercet_workers.backends.base import Row
from workers.backends.harness import open_backend, random_tokens

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads threads' states from /proc")
TASKS = Path("/proc/self/task")


def eventually(condition):
    deadline = time.monotonic() + 10
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def activity(threads):
    """Each thread's state, and how often it has left the CPU."""
    lines = [line for thread in sorted(threads) for line in (thread / "status").read_text().splitlines()]
    return [line for line in lines if line.startswith("State") or "ctxt_switches" in line]


def asleep(threads):
    before = activity(threads)
    time.sleep(0.2)
    return activity(threads) == before and before.count("State:\tS (sleeping)") == len(threads)


@pytest.mark.parametrize("count", [1, 4])
def test_threads_sleep_between_steps_and_end_on_close(checkpoint, isa, count):
    folder = checkpoint("llama")
    before = set(TASKS.iterdir())
    backend = open_backend(folder, isa, threads=count)
    # The caller is the other one. Those that loaded the weights may take a moment to go.
    eventually(lambda: len(set(TASKS.iterdir()) - before) == count - 1)
    helpers = set(TASKS.iterdir()) - before
    assert backend.description.startswith(f"fused ({isa}, {count} thread")
    rows = [Row(random_tokens(folder, 200), 0, 200, range(7), 1)]
    first = backend.run(rows)
    eventually(lambda: asleep(helpers))
    assert backend.run(rows) == first
    backend.close()
    eventually(lambda: not helpers & set(TASKS.iterdir()))
