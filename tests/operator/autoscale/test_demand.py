"""Which role a queue is blamed on while the window still holds the quiet before it."""

import pytest

from tercet_core.settings.reports import GatewayLoad, PoolLoad, WorkerLoad
from tercet_operator.autoscale.demand import decode_demand, prefill_demand


def burst(share, *, busy, fullness, waiting):
    """It has lasted for that share of the window."""
    own = GatewayLoad(
        queued_requests=88 * share, queued_tokens=17_600 * share, read_tokens=400 * share * busy
    )
    workers = WorkerLoad(
        prefill_workers=1,
        decode_workers=1,
        prefill_busy=share * busy,
        decode_running=12 * share,
        decode_waiting=waiting,
        decode_fullness=fullness,
    )
    return PoolLoad(own=own, workers=workers, complete=True)


@pytest.mark.parametrize("share", [0.1, 0.2, 0.3, 0.5, 0.7, 1])
def test_a_moments_wait_on_decode_does_not_make_prefills_queue_its_own(share):
    load = burst(share, busy=0.9, fullness=0.46 * share + 0.05, waiting=0.5)
    assert decode_demand(load, 60, ()).grow <= 1
    assert prefill_demand(load, 2).grow > 0


@pytest.mark.parametrize("share", [0.3, 0.5, 1])
def test_a_decode_that_stays_full_takes_the_blame(share):
    load = burst(share, busy=0.2, fullness=share, waiting=6 * share)
    assert decode_demand(load, 60, ()).grow > 1
    assert prefill_demand(load, 2).grow == 0


def test_embeddings_that_wait_in_a_gateway_call_for_decode_workers():
    workers = WorkerLoad(decode_workers=1, decode_running=64, decode_fullness=1)
    load = PoolLoad(own=GatewayLoad(queued_for_decode=192), workers=workers, complete=True)
    assert decode_demand(load, 60, ()).grow == pytest.approx(5)
    assert not prefill_demand(load, 2).active
