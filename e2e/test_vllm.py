"""Real vLLM servers on the CPU, in pods."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from harness.kubectl import CommandError
from harness.pool import Pool, ask
from harness.reference import Reference, tokenizer_of
from harness.replicas import summary
from harness.story import eventually, step
from harness.vllm_models import ADAPTER, GRANITE, SMOL

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")
WORKERS = ("prefill", "decode")
STORY = (
    "The keeper of the lighthouse was called Marguerite. "
    + "She climbed the stairs every evening, and wrote down each ship that passed. " * 10
    + "The keeper's name was"
)
"""It fills more than one block, and its next words are only in the first."""
COUNTING = ", ".join(map(str, range(1, 21))) + ","
NUMBERS = "".join(f" {number}," for number in range(21, 46))
"""Granite has a token for each of its characters."""
FIND_RANK = (
    "import psutil; print(*(p.pid for p in psutil.process_iter() if p.name().startswith('VLLM::Worker')))"
)
CACHE = "/var/cache/tercet/models"
SMOL_KV_BYTES = 23_040
"""For each token."""


@pytest.fixture
def pool(vllm_image, kubectl, pytestconfig):
    """It is yet to be applied."""
    yield (pool := Pool(kubectl, "vllm", pytestconfig.getoption("direct")))
    pool.delete()
    eventually(lambda: not pool.leftovers(), 180)


def handed_off(client, model, prompt):
    """The scores of a greedy answer, for which decode must have read no token of the prompt."""
    reply = client.completions.create(
        model=model["name"],
        prompt=prompt,
        max_tokens=8,
        temperature=0,
        logprobs=0,
        extra_body={"ignore_eos": True},
    )
    assert reply.timings["transferred_tokens"] == len(prompt)
    return reply.choices[0].logprobs


def pulled_tokens(pool, pod):
    return pool.kubectl.metric(pod, "vllm:prompt_tokens_by_source_total", source="external_kv_transfer")


def test_kv_goes_from_pod_to_pod_and_the_answers_are_those_of_transformers(pool, vllm_image):
    kubectl = pool.kubectl
    with step("a pool with an adapter starts from a read-only claim, in a restricted namespace"):
        pool.apply(
            engine="vllm",
            models=[SMOL | {"maxContext": 1024, "adapters": [ADAPTER]}],
            vllm={"image": vllm_image, "args": ["--enforce-eager", "--max-num-seqs=2"]},
        )
        plain, adapted = Reference(SMOL), Reference(SMOL, ADAPTER)
        pool.wait_ready("8m")
        (decode,), prompt = pool.pods("decode"), tokenizer_of(SMOL).encode(STORY)

    with pool.client() as client:
        with step("the very first request is answered from prefill's KV, as transformers answers it"):
            answer = handed_off(client, SMOL, prompt)
            assert plain.disagreements(prompt, answer) == []
            assert "Marguerite" in "".join(answer.tokens)

        with step("the adapter gives PEFT's answer, which is not the model's own"):
            answer = handed_off(client, ADAPTER, prompt)
            assert adapted.disagreements(prompt, answer) == []
            assert plain.disagreements(prompt, answer)

        with step("vLLM too has counted both prompts as pulled, and their bytes as moved by NIXL"):
            assert pulled_tokens(pool, decode) >= 2 * (len(prompt) - 1)
            assert (
                kubectl.metric(decode, "vllm:nixl_bytes_transferred_sum") >= 2 * len(prompt) * SMOL_KV_BYTES
            )

        with step("a chat is streamed through a handoff"):
            chat = ask(client)
            assert "Paris" in chat.text and chat.timings["transferred_tokens"] > 0

    with step("no container has restarted, and no server is root or can write to its image or the claim"):
        for role in WORKERS:
            ((name, pod),) = pool.pods(role).items()
            containers = pod["status"]["initContainerStatuses"] + pod["status"]["containerStatuses"]
            assert "tercet-adapters" in [it["name"] for it in containers]
            assert not any(it["restartCount"] for it in containers)
            assert kubectl("exec", name, "-c", role, "--", "id", "-u").strip() == "65532"
            for folder in ("/var/tmp", CACHE):
                with pytest.raises(CommandError, match="Read-only file system"):
                    kubectl("exec", name, "-c", role, "--", "touch", f"{folder}/file")


@pytest.mark.large
@pytest.mark.timeout(1500)
def test_a_replica_of_two_pods_takes_a_handoff_and_loses_its_follower_in_mid_stream(pool, vllm_image):
    """It needs 16 GB of memory. Prefill leaves before the second replica comes, or it would need more."""
    kubectl = pool.kubectl

    def routed():
        return kubectl.metric(gateway, "tercet_gateway_workers", role="decode")

    def restarts():
        pods = pool.pods("decode").items()
        return {name: pod["status"]["containerStatuses"][0]["restartCount"] for name, pod in pods}

    def count(**fields):
        fields = {"max_tokens": len(NUMBERS), "temperature": 0} | fields
        return client.completions.create(model=GRANITE["name"], prompt=COUNTING, **fields)

    with step("a pool starts with prefill in one pod, and decode at tensor size 2 over two"):
        pool.apply(
            engine="vllm",
            models=[GRANITE | {"maxContext": 1024}],
            vllm={"image": vllm_image, "args": ["--enforce-eager", "--max-num-seqs=2"]},
            decode={"threads": 1, "nodes": 2, "resources": {"requests": {"memory": "3Gi"}}},
        )
        prompt = tokenizer_of(GRANITE).encode(STORY)
        pool.wait_ready("10m")
        (gateway,), (leader, _) = pool.pods("gateway"), sorted(pool.pods("decode"))
        assert (summary(pool), routed()) == ("1/1", 1)

    with step("KV goes from one rank to two"), pool.client() as client:
        answer = handed_off(client, GRANITE, prompt)
        assert pulled_tokens(pool, leader) >= len(prompt) - 1

    with step("prefill makes room for a second replica, and meanwhile transformers confirms that answer"):
        kubectl("scale", "deployment/vllm-prefill", "--replicas=0")
        pool.edit(decode={"replicas": 2})
        eventually(lambda: not kubectl.list("pods", "tercet.dev/pool=vllm,tercet.dev/role=prefill"))
        assert Reference(GRANITE).disagreements(prompt, answer) == []
        assert "Marguerite" in "".join(answer.tokens)

    with step("both replicas serve"):
        eventually(lambda: (summary(pool), routed()) == ("2/2", 2), 400)
        names = sorted(pool.pods("decode"))
        followers = dict(zip(names[::2], names[1::2], strict=True))
        ranks = {it: kubectl("exec", it, "--", "python3", "-c", FIND_RANK) for it in followers.values()}

    with pool.client() as client:
        with step("a follower's rank is killed in mid-stream, and its replica leaves routing within 5 s"):
            stream = count(stream=True)
            chunks = [next(stream) for _ in range(3)]
            (leader,) = (it for it in followers if kubectl.metric(it, "vllm:num_requests_running"))
            follower = followers[leader]
            kubectl("exec", follower, "--", "sh", "-c", f"kill -KILL {ranks[follower]}")
            eventually(lambda: routed() == 1, 5)

        with step("the status counts one replica, and names that pod"):
            eventually(lambda: summary(pool) == "1/2" and follower in pool.condition().get("message", ""), 30)

        with step("the stream finishes on the other replica, and reads as if nothing had happened"):
            chunks += stream
            assert "".join(chunk.choices[0].text for chunk in chunks) == NUMBERS
            assert chunks[-1].timings["migrations"] == 1

        with step("both pods of that replica restart, no other does, and it serves again"):
            eventually(lambda: (summary(pool), routed()) == ("2/2", 2), 400)
            assert restarts() == {name: int(name in (leader, follower)) for name in names}

            def takes_part():
                with ThreadPoolExecutor() as threads:
                    replies = list(threads.map(lambda _: count(max_tokens=8), range(4)))
                assert {reply.choices[0].text for reply in replies} == {NUMBERS[:8]}
                return kubectl.metric(leader, "vllm:generation_tokens_total")

            eventually(takes_part)
