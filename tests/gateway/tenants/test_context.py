"""A context that is opened without HTTP frees the queue and writes one usage record, however it ends."""

import asyncio
import logging
from contextlib import nullcontext, suppress

import pytest

from tercet_core.runtime.metrics.gateway import GatewayMetrics
from tercet_core.runtime.tracing import RequestTrace
from tercet_gateway.tenants.admission import AdmissionController, QueueSize
from tercet_gateway.tenants.context import open_context
from tercet_gateway.types.errors import RequestError, invalid


@pytest.fixture
def records(caplog):
    caplog.set_level(logging.INFO, "tercet_gateway.usage")
    return lambda: [record.fields for record in caplog.records]


def opened(admission):
    return open_context("team", RequestTrace("id"), {}, admission, GatewayMetrics().tenants)


@pytest.mark.parametrize(
    ("failure", "outcome"),
    [
        (None, "ok"),
        (invalid("no"), "invalid_value"),
        (asyncio.CancelledError(), "cancelled"),
        (ConnectionResetError(), "cancelled"),
        (KeyError(), "internal_error"),
    ],
)
def test_each_ending_frees_the_queue_and_is_recorded(records, failure, outcome):
    admission = AdmissionController()
    with suppress(type(failure)) if failure else nullcontext(), opened(admission) as context:
        context.reserve(QueueSize(2, 50))
        assert admission.waiting == QueueSize(2, 50)
        context.usage.add(output_tokens=3)
        context.usage.add(output_tokens=4)
        if failure:
            raise failure
    assert admission.waiting == QueueSize()
    assert [(it["outcome"], it["output_tokens"]) for it in records()] == [(outcome, 7)]


def test_a_refused_request_is_recorded(records):
    admission = AdmissionController()
    admission.caps = {"team": 1}
    with opened(admission), pytest.raises(RequestError), opened(admission):
        pass
    assert [it["outcome"] for it in records()] == ["concurrency_limit", "ok"]
