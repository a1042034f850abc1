"""One pool of tiny models, with customised pods, is changed and drained in every way while it has clients."""

import json
import runpy
from contextlib import contextmanager
from pathlib import Path

import pytest

from harness.kubectl import CommandError, Kubectl, core
from harness.load import under_load
from harness.pool import ROLES, Pool
from harness.story import eventually, step

CHECKPOINTS = Path(__file__).parents[1] / "tests/support/checkpoints.py"
MODELS = {"a": {"seed": 1}, "b": {"seed": 2, "vocab_size": 288}}
REQUEST = {
    "model": "tiny",
    "prompt": "The quick brown fox jumps over the lazy dog, and the assistant answers. " * 3,
    "max_tokens": 200,
    "temperature": 0,
    "ignore_eos": True,
}
IPC_LOCK = 1 << 14


def model(name):
    return [{"name": "tiny", "source": f"/models/{name}"}]


def template(role, image):
    token = {"name": "HF_TOKEN", "valueFrom": {"secretKeyRef": {"name": "hub", "key": "token"}}}
    main = {
        "name": role,
        "env": [token],
        "volumeMounts": [{"name": name, "mountPath": f"/models/{name}"} for name in MODELS],
        "securityContext": {"capabilities": {"add": ["IPC_LOCK"]}, "runAsUser": 0, "runAsNonRoot": False},
    }
    sidecar = {
        "name": "sidecar",
        "image": image,
        "command": ["sh", "-c", "trap exit TERM; sleep 3600 & wait"],
    }
    if role == "prefill":
        sick = {"exec": {"command": ["test", "!", "-e", "/tmp/sick"]}}
        sidecar["readinessProbe"] = sick | {"periodSeconds": 2, "timeoutSeconds": 5, "failureThreshold": 1}
    linux = {"matchExpressions": [{"key": "kubernetes.io/os", "operator": "In", "values": ["linux"]}]}
    nodes = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [linux]}}
    volumes = [{"name": name, "configMap": {"name": f"model-{name}"}} for name in MODELS]
    return {"spec": {"containers": [main, sidecar], "volumes": volumes, "affinity": {"nodeAffinity": nodes}}}


@pytest.fixture(scope="module")
def pool(kubectl, release, tmp_path_factory, pytestconfig):
    """In a namespace of its own, because no Pod Security Standard allows the capability."""
    here = Kubectl(f"{kubectl.namespace}-rollouts")
    here("create", "namespace", here.namespace)
    try:
        write_checkpoint = runpy.run_path(str(CHECKPOINTS))["write_checkpoint"]
        for name, options in MODELS.items():
            folder = write_checkpoint(tmp_path_factory.mktemp(name), **options)
            here("create", "configmap", f"model-{name}", "--from-file", folder)
        here.apply(core("Secret", "hub", stringData={"token": "hf_example"}))
        small = {"resources": {"requests": {"cpu": "10m"}}}
        roles = {role: small | {"podTemplate": template(role, release.image)} for role in ROLES}
        roles["prefill"] |= {"threads": 1}
        roles["decode"] |= {"threads": 1}
        pool = Pool(here, "rolling", pytestconfig.getoption("direct"))
        pool.apply(models=model("a"), modelCache=None, drainTimeout="10m", **roles)
        pool.wait_ready()
        yield pool
    finally:
        print(here("get", "tpool,pods", "-o", "wide"))
        here("delete", "namespace", here.namespace, "--wait=false")


def pods(pool):
    return {role: set(pool.pods(role)) for role in ROLES}


def wait_for_rollout(pool):
    """Ready, and the old pods are gone, which is long before their `drainTimeout`."""
    eventually(lambda: pool.condition().get("reason") == "Serving", 180)
    eventually(lambda: not any("deletionTimestamp" in pod["metadata"] for pod in pool.children("pods")), 45)


def evicts(pool, pod, *, dry_run=True):
    eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod}}
    path = f"/api/v1/namespaces/{pool.kubectl.namespace}/pods/{pod}/eviction"
    try:
        pool.kubectl("create", "--raw", path + "?dryRun=All" * dry_run, "-f", "-", stdin=json.dumps(eviction))
    except CommandError as error:
        assert "disruption budget" in str(error)
        return False
    return True


@contextmanager
def cordoned(kubectl):
    nodes = [node["metadata"]["name"] for node in kubectl.list("nodes")]
    kubectl("cordon", *nodes)
    try:
        yield
    finally:
        kubectl("uncordon", *nodes)


@pytest.mark.parametrize("role", ROLES)
def test_a_template_gives_a_pod_its_token_affinity_capability_and_sidecar(pool, role):
    ((name, pod),) = pool.pods(role).items()
    script = "echo $HF_TOKEN; grep CapEff /proc/self/status; stat -f -c '%T %b %S' /dev/shm"
    token, _, capabilities, *shm = pool.kubectl("exec", name, "-c", role, "--", "sh", "-c", script).split()
    assert (token, int(capabilities, 16)) == ("hf_example", IPC_LOCK)
    assert {it["name"] for it in pod["status"]["containerStatuses"] if it["ready"]} == {role, "sidecar"}
    affinity = pod["spec"]["affinity"]
    assert bool(affinity.pop("podAntiAffinity", None)) == (role == "gateway")  # It spreads them over zones.
    assert affinity == template(role, "")["spec"]["affinity"]
    if role != "gateway":
        assert (shm[0], int(shm[1]) * int(shm[2])) == ("tmpfs", 128 * 2**20)


def test_network_settings_come_and_go_and_restart_nothing(pool):
    before = pods(pool)

    def service():
        return pool.kubectl.get(f"service/{pool.name}")

    with step("the Service gets a node port and an annotation, and the policies are turned off"):
        assert len(pool.children("networkpolicies")) == 2
        settings = {"type": "NodePort", "nodePort": 31987, "annotations": {"example.com/tier": "gold"}}
        pool.edit(gateway={"service": settings}, networkPolicy={"enabled": False})
        eventually(lambda: service()["spec"]["ports"][0].get("nodePort") == 31987, 20)
        assert service()["metadata"]["annotations"]["example.com/tier"] == "gold"
        eventually(lambda: not pool.children("networkpolicies"), 20)

    with step("all of it is taken back"):
        pool.edit(gateway={"service": None}, networkPolicy=None)
        eventually(lambda: service()["spec"]["type"] == "ClusterIP", 20)
        assert "annotations" not in service()["metadata"]
        eventually(lambda: len(pool.children("networkpolicies")) == 2, 20)
        assert pods(pool) == before


def test_a_new_variable_and_a_new_image_fail_no_request(pool, release):
    with under_load(pool, release.image, REQUEST) as load:
        with step("a variable is added, and every pod is replaced"):
            before = pods(pool)
            pool.edit(env=[{"name": "EXAMPLE", "value": "1"}])
            wait_for_rollout(pool)
            assert all(before[role].isdisjoint(now) for role, now in pods(pool).items())

        with step("the image gets another name, and every pod is replaced"):
            before = pods(pool)
            (pod,) = pool.pods("decode").values()
            running = pod["status"]["containerStatuses"][0]
            pool.edit(
                image=next(running[key] for key in ("image", "imageID") if running[key] != release.image)
            )
            wait_for_rollout(pool)
            assert all(before[role].isdisjoint(now) for role, now in pods(pool).items())
    assert len(set(load.answers())) == 1


def test_a_new_model_fails_no_request_even_when_reverted_half_way(pool, release):
    def answers_now():
        count = len(load.answers())
        eventually(lambda: len(load.answers()) > count + 12)
        return set(load.answers()[-9:])

    with under_load(pool, release.image, REQUEST) as load:
        with step("decode gets a second pod, and nothing restarts"):
            before = pods(pool)
            pool.edit(decode={"replicas": 2})
            wait_for_rollout(pool)
            assert all(before[role] <= now for role, now in pods(pool).items())
            (old,) = answers_now()

        with step("the model is changed, and changed back as soon as the new one has answered"):
            pool.edit(models=model("b"))
            (new,) = eventually(lambda: set(load.answers()) - {old}, 120)
            pool.edit(models=model("a"))
            wait_for_rollout(pool)
            assert answers_now() == {old}

        with step("the model is changed for good, and the gateway has never restarted"):
            pool.edit(models=model("b"))
            wait_for_rollout(pool)
            assert answers_now() == {new}
            assert pods(pool)["gateway"] == before["gateway"]

    with step("no answer mixed the two models' tokenizers, KV or weights"):
        assert set(load.answers()) == {old, new}


def test_budgets_pace_a_drain_and_never_block_it_for_good(pool):
    pool.edit(decode={"replicas": 2})
    wait_for_rollout(pool)

    with step("a role's only pod may be evicted"):
        (gateway,), (prefill,) = pool.pods("gateway"), pool.pods("prefill")
        eventually(lambda: evicts(pool, gateway), 10)

    with step("so may one that is not ready, though the budget has nothing left"):
        pool.kubectl("exec", prefill, "-c", "sidecar", "--", "touch", "/tmp/sick")
        eventually(lambda: not pool.kubectl.get("pdb/rolling-prefill")["status"]["disruptionsAllowed"])
        assert evicts(pool, prefill)
        pool.kubectl("exec", prefill, "-c", "sidecar", "--", "rm", "/tmp/sick")

    with cordoned(pool.kubectl):
        with step("of two decode pods one is evicted, and the other must wait for its replacement"):
            first, second = pool.pods("decode")
            assert evicts(pool, first, dry_run=False)
            (replacement,) = eventually(lambda: pool.pods("decode").keys() - {second})
            assert not evicts(pool, second)

        with step("the replacement has found no node for years, and the budget gives way"):
            unready = {"type": "Ready", "status": "False", "lastTransitionTime": "2020-01-01T00:00:00Z"}
            patch = json.dumps({"status": {"conditions": [unready]}})
            pool.kubectl("patch", "pod", replacement, "--subresource=status", "--patch", patch)
            eventually(lambda: evicts(pool, second), 20)

    with step("with a node for it, the budget holds again"):
        eventually(lambda: pool.kubectl.get("pdb/rolling-decode")["spec"]["maxUnavailable"] == 1)
