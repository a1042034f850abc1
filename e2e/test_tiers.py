"""An agent's context outlives its pods, moves between them, and a second model joins without a break."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from harness.models import empty_claim
from harness.pool import Pool
from harness.story import eventually, step

WORKERS = ("prefill", "decode")
SMOL = {"name": "smol", "source": "HuggingFaceTB/SmolLM2-135M-Instruct"}
SECOND = SMOL | {"name": "second", "weights": "int8"}
TIERS = {"hot": {"size": "384Mi"}, "warm": {"size": "16Mi"}, "cold": {"size": "256Mi", "claimName": "kv"}}
OPENING = "France is a country in Europe, and Paris is its capital. " * 8 + "Here is its history:"


@pytest.fixture(scope="module")
def pool(kubectl, release, pytestconfig):
    """Both roles name one claim. Decode has room for only one model's weights."""
    pool = Pool(kubectl, "tiers", pytestconfig.getoption("direct"))
    worker = {"threads": 1, "kvCache": TIERS}
    with step("the claim does not exist, and the status says so"):
        pool.apply(
            models=[SMOL], drainTimeout="2s", prefill=worker, decode=worker | {"weightMemory": "320Mi"}
        )
        assert f"PersistentVolumeClaim {kubectl.namespace}/kv" in pool.wait_reason("MissingClaim")
    with empty_claim(kubectl, "kv", release.image):
        try:
            pool.wait_ready()
            yield pool
        finally:
            pool.delete()
            eventually(lambda: not pool.children("pods"))  # They write to the claim as they stop.


def complete(client, prompt, max_tokens=8, model="smol", **options):
    return client.completions.create(
        model=model,
        prompt=prompt,
        max_tokens=max_tokens,
        temperature=0,
        extra_body={"ignore_eos": True},
        **options,
    )


def cached(reply):
    return reply.usage.prompt_tokens_details.cached_tokens


def pages_read(pool, role, tier):
    (pod,) = pool.pods(role)
    return pool.kubectl.metric(pod, "tercet_kv_read_pages_total", tier=tier)


@contextmanager
def streaming(client):
    """Yields the chunks so far of an answer, which must neither end nor fail while the block runs."""
    chunks, enough = [], threading.Event()

    def read():
        with complete(client, OPENING, 8000, stream=True) as stream:
            for chunk in stream:
                chunks.append(chunk)
                if enough.is_set():
                    return

    with ThreadPoolExecutor() as threads:
        reading = threads.submit(read)
        try:
            eventually(lambda: chunks)
            yield chunks
        finally:
            enough.set()
            reading.result()
    assert not any(choice.finish_reason for chunk in chunks for choice in chunk.choices)


def test_a_conversation_is_fetched_from_a_peer_and_survives_its_pods(pool):
    with pool.client() as client:
        with step("the first turn is handed off, and only decode has its answer"):
            first = complete(client, OPENING, 100)
            assert (cached(first), first.timings["transferred_tokens"] > 0) == (0, True)

        with step("a long second turn goes to prefill, which fetches that answer from decode"):
            turn = OPENING + first.choices[0].text + "\nBerlin is the capital of Germany, its neighbour." * 30
            second = complete(client, turn)
            assert cached(second) > first.usage.prompt_tokens + 32
            assert pages_read(pool, "prefill", "peer") > 0

        with step("both workers' pods are deleted"):
            old = [name for role in WORKERS for name in pool.pods(role)]
            pool.kubectl("delete", "pods", *old)
            eventually(lambda: not any(name in pool.pods(role) for role in WORKERS for name in old))
            for role in WORKERS:
                pool.kubectl("rollout", "status", f"deployment/{pool.name}-{role}", "--timeout=2m")

        with step("the new decode pod reads the conversation from the claim, and answers alike"):
            pool.wait_reason("Serving")
            again = complete(client, turn)
            assert cached(again) >= again.usage.prompt_tokens - 32
            assert again.choices[0].text == second.choices[0].text
            assert pages_read(pool, "decode", "cold") * 32 >= cached(again)

    with step("each role has a private folder there"):
        (pod,) = pool.pods("decode")
        script = "cd /var/cache/tercet/kv && stat -c '%n %a %u' */pages"
        found = pool.kubectl("exec", pod, "--", "sh", "-c", script).splitlines()
        assert found == [f"kv-tiers-{role}/pages 700 65532" for role in sorted(WORKERS)]


def test_a_tenant_turns_flex_and_nothing_restarts(pool):
    def pods():
        return {role: pool.pods(role).keys() for role in (*WORKERS, "gateway")}

    before = pods()
    with pool.client() as client:
        for tier in ("flex", "default"):
            with step(f"the tenant's class becomes {tier}"):
                pool.edit(gateway={"tenants": [{"name": "default", "serviceTier": tier}]})
                pool.wait_reason("Serving")
                assert getattr(complete(client, "Hello", 1), "service_tier", "default") == tier
    assert pods() == before


def test_a_second_model_interrupts_no_stream(pool):
    with pool.client() as client, streaming(client) as chunks:
        with step("a model is added, and the stream's pod is replaced"):
            (old,) = pool.pods("decode")
            pool.edit(models=[SMOL, SECOND])
            pool.wait_reason("Serving")
            eventually(lambda: not pool.kubectl.get(f"pod/{old}"))

        with step("the new model answers, and the stream goes on"):
            assert "Paris" in complete(client, "The capital of France is", model="second").choices[0].text
            count = len(chunks)
            eventually(lambda: len(chunks) > count + 8)
