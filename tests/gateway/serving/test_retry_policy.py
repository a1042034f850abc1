"""When a sequence is retried, and which states it can pass through."""

import pytest

from tercet_gateway.routing.worker_state import WorkerCapabilities, WorkerState
from tercet_gateway.serving.generation import TRANSITIONS, GenerationState
from tercet_gateway.serving.retry import MAX_MIGRATIONS, RetryPolicy


def worker(instance, **fields):
    return WorkerState("decode", "address", instance, **fields)


@pytest.mark.parametrize("crashes", [False, True])
def test_three_failures_without_a_token_are_the_limit_and_only_a_crash_causes_a_backoff(crashes):
    policy, seen = RetryPolicy(), []
    for name in "abc":
        delay = policy.on_failure(worker(name), [] if crashes else [worker(name)])
        seen.append((policy.on_last_retry, policy.exhausted, delay > 0))
    assert seen == [(False, False, False), (True, False, crashes), (True, True, crashes)]


def test_failures_between_tokens_have_a_higher_limit():
    policy = RetryPolicy()
    for _ in range(MAX_MIGRATIONS + 1):
        assert not policy.exhausted
        policy.on_token()
        policy.on_failure(worker("a"), [])
    assert policy.exhausted and not policy.on_last_retry


@pytest.mark.parametrize("has_instance_id", [False, True])
def test_a_lost_worker_is_not_counted_once_the_same_process_is_back(has_instance_id):
    policy, capabilities = RetryPolicy(), WorkerCapabilities(has_instance_id=has_instance_id)
    policy.on_failure(worker("a", capabilities=capabilities), [])
    policy.on_failure(worker("b"), [worker("a", capabilities=capabilities)])
    assert policy.on_last_retry != has_instance_id


def test_a_sequence_can_be_cancelled_in_any_state_and_then_stays_finished():
    assert TRANSITIONS.keys() == set(GenerationState)
    for state, following in TRANSITIONS.items():
        assert not following if state is GenerationState.FINISHED else GenerationState.FINISHED in following
