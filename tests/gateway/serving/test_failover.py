"""Real workers die, freeze and drain under a stream, and the client reads the same text."""

import signal

import pytest

from gateway.harness import client_of, tokens, wait_idle
from support.processes import Pool, gateway, running, wait_until, worker

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")
REQUEST = {
    "model": "smol",
    "prompt": "The three of them set out at dawn, and by noon they had reached the river. " * 2,
    "max_tokens": 40,
    "seed": 5,
    "frequency_penalty": 0.5,
    "extra_body": {"ignore_eos": True, "repetition_penalty": 1.2},
}


@pytest.fixture(scope="module")
def processes():
    prefill, decode = [worker("prefill")], [worker("decode", drain_seconds=0) for _ in range(2)]
    front = gateway(prefill, decode)
    with running(*prefill, *decode, front):
        yield Pool(front, prefill, decode)


@pytest.fixture
def pool(processes):
    """Workers that a test ended come back behind the same addresses, with no restart of the gateway."""
    for process in processes.prefill + processes.decode:
        if process.popen.poll() is not None:
            process.start().wait_ready()
    wait_until(lambda: processes.gateway.metric("tercet_gateway_workers") == 3, "all workers to be connected")
    return processes


@pytest.fixture(scope="module")
def undisturbed(processes):
    return client_of(processes.gateway).completions.create(**REQUEST).choices[0].text


@pytest.mark.parametrize(
    "fault", [signal.SIGKILL, signal.SIGTERM, signal.SIGSTOP], ids=lambda fault: fault.name
)
def test_a_stream_outlives_its_decode_worker(undisturbed, pool, fault):
    wait_idle(*pool.decode)
    counted = pool.gateway.metric("tercet_gateway_migrations_total")
    stream = client_of(pool.gateway).completions.create(
        **REQUEST, stream=True, stream_options={"include_usage": True}
    )
    chunks = [next(stream) for _ in range(3)]
    victim = next(w for w in pool.decode if w.metric("tercet_worker_sequences"))
    victim.signal(fault)
    try:
        *chunks, last = [*chunks, *stream]
    finally:
        victim.signal(signal.SIGCONT)
    assert "".join(chunk.choices[0].text for chunk in chunks) == undisturbed
    assert (last.usage.completion_tokens, last.timings["migrations"]) == (40, 1)
    wait_until(lambda: pool.gateway.metric("tercet_gateway_migrations_total") == counted + 1, "the count")
    if fault == signal.SIGSTOP:
        wait_idle(victim)
    else:
        victim.popen.wait(30)


def test_without_prefill_the_gateway_is_unready_but_decode_answers(pool):
    def transferred(salt):
        reply = client_of(pool.gateway).completions.create(
            model="smol", prompt=tokens(70, salt), max_tokens=1
        )
        return reply.timings["transferred_tokens"]

    pool.prefill[0].kill()
    assert transferred(1) == 0
    assert not pool.gateway.is_ready()
    pool.prefill[0].start()
    pool.gateway.wait_ready()
    assert transferred(2) == 64


@pytest.mark.parametrize("tier", ["default", "flex"])
def test_a_draining_worker_hands_its_pages_over_and_leaves_once_they_are_taken(pool, tier):
    def computed(*workers):
        return sum(it.metric("tercet_worker_tokens_total", kind="computed") for it in workers)

    wait_idle(*pool.decode)
    asked = REQUEST | {
        "prompt": tokens(300, 5 + len(tier)),
        "max_tokens": 100,
    }
    asked["extra_body"] = asked["extra_body"] | {"service_tier": tier}
    client = client_of(pool.gateway)
    stream = client.completions.create(**asked, stream=True)
    chunks = [next(stream) for _ in range(40)]
    victim, heir = sorted(pool.decode, key=lambda it: -it.metric("tercet_worker_sequences"))
    before, fetched = computed(heir, *pool.prefill), heir.metric("tercet_kv_read_pages_total", tier="peer")
    victim.signal(signal.SIGTERM)
    chunks += stream
    assert chunks[-1].timings["migrations"] == 1
    assert heir.metric("tercet_kv_read_pages_total", tier="peer") - fetched >= 340 // 32
    assert computed(heir, *pool.prefill) - before <= 60 + 32
    assert victim.popen.wait(30) == 0 and "did not fetch" not in victim.log()
    assert "".join(it.choices[0].text for it in chunks) == client.completions.create(**asked).choices[0].text


def test_with_no_worker_left_a_stream_waits_for_the_next(undisturbed, pool):
    stream = client_of(pool.gateway).completions.create(**REQUEST, stream=True)
    chunks = [next(stream) for _ in range(3)]
    for process in pool.decode:
        process.kill()
    pool.decode[0].start()
    chunks += stream
    assert "".join(it.choices[0].text for it in chunks) == undisturbed and chunks[-1].timings["migrations"]
