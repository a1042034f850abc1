"""Things that happen to a pool while it serves."""

from concurrent.futures import ThreadPoolExecutor

import openai

from harness.pool import ROLES, ask
from harness.story import eventually, step


def test_a_new_decode_pod_gets_requests(demo):
    with demo.client() as client:
        with step("the gateway is using the one decode pod"):
            ask(client)
            old = demo.pods("decode")
            ready_since = demo.condition()["lastTransitionTime"]

        with step("someone scales decode with kubectl, and the operator lets it be"):
            demo.kubectl("scale", "deployment/demo-decode", "--replicas=2")
            eventually(lambda: demo.kubectl.get(demo.target)["status"]["decode"]["summary"] == "2/2", 180)
            (new,) = demo.pods("decode").keys() - old.keys()

        def new_pod_takes_part():
            with ThreadPoolExecutor() as threads:
                list(threads.map(ask, [client] * 3))
            return demo.kubectl.metric(new, "tercet_worker_tokens_total")

        with step("requests reach the new pod"):
            eventually(new_pod_takes_part, 20)

        with step("decode is scaled back, and requests are still answered"):
            demo.kubectl("scale", "deployment/demo-decode", "--replicas=1")
            assert ask(client).text
            demo.wait_reason("Serving")

        with step("the pool was Ready all along"):
            assert demo.condition()["lastTransitionTime"] == ready_since


def test_a_frozen_worker_is_restarted(demo):
    with step("prefill gets a quicker liveness probe, and Ready waits for the new pod"):
        old = demo.pods("prefill")
        probe = {"periodSeconds": 1, "timeoutSeconds": 2}
        # A container's first process cannot be stopped from inside, unless it is not the pod's first.
        pod = {"shareProcessNamespace": True, "terminationGracePeriodSeconds": 2}
        demo.edit(
            prefill={
                "podTemplate": {"spec": pod | {"containers": [{"name": "prefill", "livenessProbe": probe}]}}
            }
        )
        demo.wait_ready()
        (name,) = demo.pods("prefill")
        assert name not in old

    def restarts():
        return demo.pods("prefill")[name]["status"]["containerStatuses"][0]["restartCount"]

    with step("it is busy with a prompt, and is left alone"), demo.client() as client:
        assert ask(client).timings["transferred_tokens"] > 0
        assert restarts() == 0

    with step("its process freezes, and Kubernetes restarts it"):
        freeze = (
            "import psutil\n"
            "(worker,) = [p for p in psutil.process_iter() if p.cmdline()[-2:] == ['run', 'prefill']]\n"
            "worker.suspend()"
        )
        demo.kubectl("exec", name, "--", "python", "-c", freeze)
        eventually(restarts)
        demo.wait_reason("Crashing")

    with step("once the pool is Ready again, prompts are handed off again"):
        demo.wait_ready()
        with demo.client() as client:
            assert ask(client).timings["transferred_tokens"] > 0


def test_ready_after_an_edit_means_that_the_gateway_has_it(demo):
    (model,) = demo.kubectl.get(demo.target)["spec"]["models"]
    pods = {role: demo.pods(role).keys() for role in ROLES}

    def prompt_tokens():
        reply = client.chat.completions.create(
            model="smol", messages=[{"role": "user", "content": "Hello"}], max_tokens=1
        )
        return reply.usage.prompt_tokens

    with demo.client() as client:
        with step("the model gets a template with no markup, and the next request uses it"):
            demo.edit(models=[model | {"chatTemplate": "{{ messages[0].content }}"}])
            demo.wait_ready()
            assert prompt_tokens() == 1

        with step("the template is taken away again, and no pod was replaced"):
            demo.edit(models=[model])
            demo.wait_ready()
            assert prompt_tokens() > 1
            assert {role: demo.pods(role).keys() for role in ROLES} == pods

        with step("the status says what the gateway found in the model's files"):
            (found,) = demo.kubectl.get(demo.target)["status"]["models"]
            assert (found["callFormat"], found["reasoning"]) == ("built-in", "none")
            assert found["context"] == client.models.retrieve("smol").max_model_len
            assert [it["runs"] for it in found["engines"]] == [True, True, True]


def test_a_new_tenant_needs_no_restart(demo):
    gateways = demo.pods("gateway").keys()

    with step("a tenant is added to the pool's Secret"):
        demo.kubectl.patch("secret/demo-api-keys", {"stringData": {"research": "sk-research\n"}})

    def accepted():
        try:
            return client.models.list().data
        except openai.AuthenticationError:
            return None

    with step("the same gateway accepts its key"), demo.client("sk-research") as client:
        assert [model.id for model in eventually(accepted)] == ["smol"]
        assert demo.pods("gateway").keys() == gateways
