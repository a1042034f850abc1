"""Granite 3.1 1B-A400M at tensor size 2 over two pods, under `tercet up`. It needs 20 GB of free memory."""

import os
import re
import signal
import time
from contextlib import suppress

import psutil
import pytest
import torch
import transformers
from prometheus_client.parser import text_string_to_metric_families
from tests_vllm.local_pool import running
from tests_vllm.servers import CONTEXT, WORKER

from gateway.harness import client_of, http
from support.processes import wait_until

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
PREAMBLE = (
    "This page of the atlas lists plain facts about the world, one to a line, for pupils to learn. " * 5
)
FACTS = [
    "The capital of France is",
    "The largest planet in the solar system is",
    "Water is made of hydrogen and",
]
COUNTING = PREAMBLE + ", ".join(map(str, range(1, 21))) + ","
NUMBERS = "".join(f" {number}," for number in range(21, 41))
PODS = [["decode-0", "decode-0.1"], ["decode-1", "decode-1.1"]]
OUT_OF_ROUTING_SECONDS = 5


@pytest.fixture(scope="module")
def expected():
    """transformers' first tokens after each fact, and their log probabilities."""
    tokenizer, found = transformers.AutoTokenizer.from_pretrained(GRANITE), {}
    model = transformers.AutoModelForCausalLM.from_pretrained(GRANITE, dtype=torch.float32)
    for page, fact in enumerate(FACTS):
        text = f"Page {page}. {PREAMBLE}{fact}"  # No two share a block, so each is handed off whole.
        prompt = tokenizer(text, return_tensors="pt")
        out = model.generate(**prompt, max_new_tokens=2, output_logits=True, return_dict_in_generate=True)
        scores = [float(it.log_softmax(-1).max()) for it in out.logits]
        found[text] = tokenizer.decode(out.sequences[0, -2:]), scores
    return found


@pytest.fixture(scope="module")
def up(pytestconfig, tmp_path_factory, expected):
    model = {"name": "granite", "source": GRANITE, "maxContext": CONTEXT}
    roles = {"prefill": WORKER, "decode": WORKER | {"replicas": 2, "nodes": 2}}
    with running(pytestconfig, tmp_path_factory.mktemp("pool"), model, **roles) as up:
        yield up


@pytest.fixture
def client(up):
    wait_until(lambda: routed(up) == 2, "both replicas to serve", 800)
    with client_of(up) as client:
        yield client.with_options(timeout=300)


def metrics_url(up, name):
    return re.search(rf"^  {re.escape(name)} +pid \d+ +metrics (\S+)/metrics", up.stdout, re.MULTILINE)[1]


def metric(up, process, name, **labels):
    families = text_string_to_metric_families(http.get(f"{metrics_url(up, process)}/metrics").text)
    samples = (it for family in families for it in family.samples if it.name == name)
    return sum(it.value for it in samples if labels.items() <= it.labels.items())


def routed(up):
    """How many decode replicas the gateway routes to."""
    return metric(up, "gateway", "tercet_gateway_workers", role="decode")


def launcher_of(up, name):
    port = f"--port={metrics_url(up, name).rpartition(':')[2]}"
    for child in psutil.Process(up.popen.pid).children():
        with suppress(psutil.NoSuchProcess):
            if port in child.cmdline():
                return child
    raise AssertionError(f"{name} does not run")


def kill_rank(launcher):
    """Only the process that computes. vLLM's follower then exits with 0, and its leader stays healthy."""
    (rank,) = (it for it in launcher.children(recursive=True) if it.name().startswith("VLLM::Worker"))
    rank.kill()


def test_answers_agree_with_transformers_through_a_handoff_from_one_rank_to_two(client, expected):
    for prompt, (text, scores) in expected.items():
        reply = client.completions.create(
            model="granite", prompt=prompt, max_tokens=2, temperature=0, logprobs=1
        )
        assert reply.choices[0].text == text
        assert reply.choices[0].logprobs.token_logprobs == pytest.approx(scores, abs=0.25)
        assert reply.timings["transferred_tokens"] == reply.usage.prompt_tokens


@pytest.mark.parametrize(
    ("fault", "migrations"),
    [(kill_rank, 1), (psutil.Process.terminate, 0)],
    ids=["its rank is killed", "it is told to stop"],
)
def test_a_stream_outlives_a_follower(up, client, fault, migrations):
    chunks = []
    asked = {"model": "granite", "prompt": COUNTING, "temperature": 0, "max_tokens": len(NUMBERS)}
    for chunk in client.completions.create(**asked, stream=True):
        chunks.append(chunk)
        if len(chunks) == 3:
            (follower,) = (
                follower for leader, follower in PODS if metric(up, leader, "vllm:num_requests_running")
            )
            fault(launcher_of(up, follower))
    assert "".join(it.choices[0].text for it in chunks) == NUMBERS
    assert chunks[-1].timings["migrations"] == migrations
    wait_until(lambda: routed(up) == 1, "the replica to leave routing", OUT_OF_ROUTING_SECONDS)


def test_an_idle_replica_whose_follower_falls_silent_leaves_routing_and_comes_back(up, client):
    follower = launcher_of(up, "decode-1.1")
    os.killpg(follower.pid, signal.SIGSTOP)
    since = time.monotonic()
    wait_until(lambda: routed(up) == 1, "the replica to leave routing")
    print(f"out of routing after {time.monotonic() - since:.1f} s")
    assert "decode-1 failed: pod 1 of this replica was lost" in up.wait_for(
        lambda: "decode-1 failed" in up.stderr and up.stderr, "its cause"
    )
    os.killpg(follower.pid, signal.SIGKILL)
    wait_until(lambda: routed(up) == 2, "it to come back", 800)
