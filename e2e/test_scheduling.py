"""What the scheduler makes of a pool's pods, on nodes that exist only in the API server and run nothing."""

from collections import Counter

import pytest

from harness.kubectl import core
from harness.story import eventually, step

pytestmark = pytest.mark.mostly_waits

PRETEND, ZONE = "tercet.dev/pretend", "topology.kubernetes.io/zone"
PLACEMENT = {"nodeSelector": {PRETEND: "true"}, "tolerations": [{"operator": "Exists"}]}
DRA, DRIVER = "resource.k8s.io/v1", "pretend.nvidia.com"


@pytest.fixture
def add_node(kubectl, pytestconfig):
    def add(name, zone=None, *, attractive=True):
        """An attractive node has room and the image, which outweigh the scheduler's own spreading."""
        cpus, image = (
            32 if attractive else 1,
            {"names": [pytestconfig.getoption("image")], "sizeBytes": 10**11},
        )
        labels = {PRETEND: "true", "kubernetes.io/hostname": name} | ({ZONE: zone} if zone else {})
        capacity = {"cpu": str(cpus), "memory": f"{4 * cpus}Gi", "ephemeral-storage": "100Gi", "pods": "20"}
        spec = {"taints": [{"key": PRETEND, "effect": "NoSchedule"}]}
        node = core(
            "Node", name, spec=spec, status={"capacity": capacity, "images": [image] if attractive else []}
        )
        kubectl.apply(node | {"metadata": {"name": name, "labels": labels}})

    yield add
    for node in kubectl.list("nodes", PRETEND):
        remove_pods(kubectl, f"--field-selector=spec.nodeName={node['metadata']['name']}")
    kubectl("delete", "nodes", "--selector", PRETEND)


def remove_pods(kubectl, *which):
    """No kubelet would confirm that they have stopped."""
    kubectl("delete", "pods", "--force", "--ignore-not-found", *which)


def nodes_of(pool, role):
    return Counter(pod["spec"].get("nodeName") for pod in pool.pods(role).values())


def hears(pool, reason, words):
    eventually(lambda: (now := pool.condition()).get("reason") == reason and words in now["message"])


@pytest.mark.parametrize(("zones", "replicas"), [((None, None, None), 3), (("a", "a", "b"), 2)])
def test_gateways_spread_although_some_nodes_are_more_attractive(add_node, unscheduled, zones, replicas):
    for index, zone in enumerate(zones):
        add_node(f"pretend-{index}", zone, attractive=zone == "a" or index == 0)
    pool = unscheduled("spread", gateway={"replicas": replicas, "podTemplate": {"spec": PLACEMENT}})

    eventually(lambda: None not in (nodes := nodes_of(pool, "gateway")) and nodes.total() == replicas)
    used = [zones[int(node[-1])] for node in nodes_of(pool, "gateway")]
    assert len(used) == replicas
    assert set(used) == set(zones)


@pytest.fixture
def use_class(kubectl):
    """Applies the AcceleratorClass `claimed`. The DeviceClass of the same name is left to the test."""
    if DRA not in kubectl("api-versions").split():
        pytest.skip(f"the cluster lacks {DRA}")

    def use(selector):
        images = {"vllm": "registry.invalid/vllm:v0.35.0"}
        scheduling = PLACEMENT | {"deviceClassName": DRIVER, "deviceSelectors": [selector], "images": images}
        kind = {"apiVersion": "tercet.dev/v1alpha1", "kind": "AcceleratorClass"}
        kubectl.apply(kind | {"metadata": {"name": "claimed"}, "spec": {"scheduling": scheduling}})

    yield use
    kinds = ("acceleratorclass/claimed", f"deviceclass/{DRIVER}", f"resourceslice/{DRIVER}")
    kubectl("delete", "--ignore-not-found", *kinds)


def dra(kind, **spec):
    return {"apiVersion": DRA, "kind": kind, "metadata": {"name": DRIVER}, "spec": spec}


def having(attribute, value):
    return f"device.attributes['{DRIVER}'].{attribute} == '{value}'"


def test_a_role_claims_devices_and_the_status_says_what_it_waits_for(
    add_node, use_class, unscheduled, kubectl
):
    def allocated():
        statuses = (claim.get("status", {}) for claim in pool.children("resourceclaims"))
        results = (it["allocation"]["devices"]["results"] for it in statuses if "allocation" in it)
        return {result["device"] for each in results for result in each}

    def templates():
        return {it["metadata"]["name"] for it in pool.children("resourceclaimtemplates")}

    add_node("pretend-0")
    use_class(having("size", "big"))
    claiming = {"accelerator": "claimed", "devices": 2, "parallelism": {"data": 2}, "podTemplate": {}}
    parked = {"accelerator": "nvidia-h100", "image": "registry.invalid/vllm:v0.35.0"}
    shared = {"metadata": {"labels": {"env": "test"}}}
    pool = unscheduled("claims", engine="vllm", prefill=claiming, decode=parked, podTemplate=shared)

    with step("the DeviceClass is missing, and then has no devices"):
        hears(pool, "NoAccelerator", f"no node has the DeviceClass {DRIVER}")
        kubectl.apply(dra("DeviceClass", selectors=[{"cel": {"expression": f"device.driver == '{DRIVER}'"}}]))
        hears(pool, "NoAccelerator", f"enough free devices of the DeviceClass {DRIVER}")

    with step("a node offers four, and the pod gets the two that match"):
        sizes = {"big-0": "big", "small-0": "small", "big-1": "big", "small-1": "small"}
        devices = [{"name": name, "attributes": {"size": {"string": it}}} for name, it in sizes.items()]
        whole = {"name": "pretend-0", "generation": 1, "resourceSliceCount": 1}
        kubectl.apply(dra("ResourceSlice", driver=DRIVER, nodeName="pretend-0", pool=whole, devices=devices))
        eventually(lambda: allocated() == {"big-0", "big-1"} and "pretend-0" in nodes_of(pool, "prefill"))
        hears(pool, "PodsNotReady", "its gate tercet.dev/unscheduled")
        assert {pod["metadata"]["labels"]["env"] for pod in pool.children("pods")} == {"test"}
        (first,), (old,) = templates(), pool.pods("prefill")

    with step("a selector that does not compile is refused, and replaces no pod"):
        use_class("device.")
        hears(pool, "ApplyFailed", "compilation failed")
        assert list(pool.pods("prefill")) == [old]

    with step("one that names an unknown attribute fails in the scheduler"):
        use_class(having("colour", "red"))
        eventually(lambda: old not in pool.pods("prefill"))
        assert first in templates()
        remove_pods(kubectl, old)
        hears(pool, "Unschedulable", "no such key: colour")

    with step("each edit makes a template, and only the two before the current one stay"):
        use_class(having("size", "medium"))
        hears(pool, "NoAccelerator", "that match deviceSelectors")
        use_class(having("size", "small"))
        eventually(lambda: allocated() == {"small-0", "small-1"})
        eventually(lambda: len(templates()) == 3 and first not in templates())

    with step("the templates go with the pool"):
        pool.delete()
        eventually(lambda: not templates())
