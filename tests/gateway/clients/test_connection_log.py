"""What a gateway logs about a worker that it cannot reach."""

import logging

from tercet_core.runtime.credentials import PoolCredentials
from tercet_gateway.clients import dialer
from tercet_gateway.clients.transports import WorkerTransports


def logged(caplog, *reasons):
    """A reason of None is a connection."""
    caplog.set_level(logging.INFO)
    transports = WorkerTransports(PoolCredentials())
    it = dialer.Dialer("w", transports)
    (it.transport,) = transports.usable
    for reason in reasons:
        it.on_failed(reason, listed=True) if reason else it.on_connected()
    return caplog.messages


def test_a_worker_that_is_starting_is_not_logged(caplog):
    assert logged(caplog, "refused", "reset", None) == ["connected to w"]


def test_one_that_stays_away_is_named_once_for_each_reason(caplog, monkeypatch):
    monkeypatch.setattr(dialer, "STARTING_SECONDS", 0)
    assert logged(caplog, "refused", "refused", "reset") == ["waiting for w: refused", "waiting for w: reset"]


def test_one_that_was_there_is_missed_at_once(caplog):
    assert logged(caplog, None, "reset", "refused")[1:] == ["w is gone: reset", "waiting for w: refused"]
