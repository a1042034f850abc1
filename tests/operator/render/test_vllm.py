"""The objects of a pool with `engine: vllm`."""

import re

import pytest

from support.vllm_pools import vllm_manifest
from tercet_core.engines.vllm.identity import VllmIdentity
from tercet_core.errors import ManifestError
from tercet_core.manifest import parse_accelerator, parse_pool
from tercet_core.models.fetch import FetchSettings
from tercet_core.resources.accelerator import builtin_accelerators
from tercet_core.settings.process import SETTINGS_VARIABLE
from tercet_core.settings.proxy import ProxySettings
from tercet_operator.render.defaults import apply_defaults
from tercet_operator.render.fetch import fetch_job
from tercet_operator.render.pool import pod_specs, render_pool

CLASSES = {**builtin_accelerators(), "bare": parse_accelerator({"metadata": {"name": "bare"}})}
H100 = {"accelerator": "nvidia-h100"}
WARM = H100 | {"kvCache": {"warm": {"size": "64Gi"}}}


def with_defaults(records=(), **spec):
    return apply_defaults(parse_pool(vllm_manifest(**spec) | {"status": {"models": list(records)}}), CLASSES)


def render(**spec):
    objects = render_pool(with_defaults(**spec), CLASSES, "tercet:1")
    return {(obj["kind"], obj["metadata"]["name"]): obj.get("spec") for obj in objects}


def pod(role="decode", **spec):
    return render(**spec)["Deployment", f"demo-{role}"]["template"]["spec"]


def container(role="decode", **spec):
    return pod(role, **spec)["containers"][0]


def variables(main):
    return {it["name"]: it.get("value", it.get("valueFrom")) for it in main["env"]}


def test_a_server_gets_its_devices_its_address_and_room_to_write():
    spec = pod(prefill=H100, decode=H100 | {"devices": 4})
    (main,) = spec["containers"]
    assert (main["command"][-1], main["resources"]["limits"]) == ("vllm", {"nvidia.com/gpu": 4})
    assert "--tensor-parallel-size=4" in main["args"]
    assert variables(main)["VLLM_NIXL_SIDE_CHANNEL_HOST"] == {"fieldRef": {"fieldPath": "status.podIP"}}
    assert {variables(main)["HOME"], "/dev/shm"} <= {mount["mountPath"] for mount in main["volumeMounts"]}
    assert {"name": "shm", "emptyDir": {"medium": "Memory", "sizeLimit": "8192Mi"}} in spec["volumes"]
    assert spec["securityContext"] == pod("gateway")["securityContext"]
    assert main["securityContext"] == container("gateway")["securityContext"]


def test_the_warm_tier_counts_as_the_pods_memory():
    asked = (container(prefill=H100, decode=it)["resources"]["requests"]["memory"] for it in (H100, WARM))
    assert list(asked) == [f"{12 * 1024}Mi", f"{(12 + 64) * 1024}Mi"]


@pytest.mark.parametrize("limits", [{}, {"memory": "66Gi"}])
def test_shared_memory_has_room_for_the_warm_tier(limits):
    volumes = pod(prefill=H100, decode=WARM | {"resources": {"limits": limits}})["volumes"]
    assert {"name": "shm", "emptyDir": {"medium": "Memory", "sizeLimit": "67584Mi"}} in volumes


def test_a_warm_tier_on_a_cpu_gives_no_objects():
    with pytest.raises(ManifestError, match=re.escape("spec.decode.kvCache.warm: ")):
        render(decode=WARM | {"accelerator": "cpu"})


def test_with_tls_only_the_proxy_is_reachable_and_only_it_has_the_credentials():
    objects = render(image="tercet:2")
    template = objects["Deployment", "demo-decode"]["template"]
    (main,), (proxy, *_) = (template["spec"][field] for field in ("containers", "initContainers"))
    settings = ProxySettings.from_json(variables(proxy)[SETTINGS_VARIABLE])
    assert {"--host=127.0.0.1", f"--port={settings.vllm_port}"} <= set(main["args"]) and "ports" not in main
    assert (proxy["image"], proxy["restartPolicy"]) == ("tercet:2", "Always")
    assert proxy["securityContext"] == main["securityContext"]
    assert variables(proxy)["VLLM_API_KEY"] == variables(main)["VLLM_API_KEY"]
    assert objects["Service", "demo-decode"]["ports"][0]["targetPort"] == settings.port
    assert {"name": "metrics", "containerPort": settings.metrics_port} in proxy["ports"]
    assert template["metadata"]["annotations"]["prometheus.io/port"] == str(settings.metrics_port)
    assert main["readinessProbe"]["httpGet"] == {"path": "/health", "port": settings.metrics_port}
    folders = {str(settings.trust.tls_dir), str(settings.trust.secrets_dir)}
    assert {mount["mountPath"] for mount in proxy["volumeMounts"]} == folders
    assert folders.isdisjoint(mount["mountPath"] for mount in main["volumeMounts"])
    assert not template["spec"].get("shareProcessNamespace")


def test_the_init_containers_keep_a_pod_in_the_guaranteed_class():
    added = pod(decode={"resources": {"limits": {"cpu": "8", "memory": "32Gi"}}})["initContainers"]
    given = [it["resources"] for it in added]  # A request that is left out equals its limit.
    assert [it["limits"] | it.get("requests", {}) == it["limits"] for it in given] == [True] * 3
    assert all(it["limits"].keys() >= {"cpu", "memory"} for it in given)


def test_without_tls_gateways_probes_and_scrapers_all_find_the_one_port():
    objects = render(mutualTls={"enabled": False})
    template = objects["Deployment", "demo-decode"]["template"]
    (main,) = template["spec"]["containers"]
    assert main["ports"] == [{"name": "metrics", "containerPort": 8000}]
    assert "--port=8000" in main["args"]
    assert objects["Service", "demo-decode"]["ports"] == [{"name": "http", "port": 8000, "targetPort": 8000}]
    assert template["metadata"]["annotations"]["prometheus.io/port"] == "8000"
    for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
        assert main[probe]["httpGet"] == {"path": "/health", "port": "metrics"}


@pytest.mark.parametrize(
    ("image", "drains"), [("vllm:v0.32.0", True), ("vllm", True), ("vllm:v0.16.0", False)]
)
def test_requests_get_the_drain_timeout_with_any_release(image, drains):
    spec = pod(vllm={"image": image}, drainTimeout="100s")
    (main,) = spec["containers"]
    assert ("--shutdown-timeout=100" in main["args"]) == drains
    assert main["lifecycle"]["preStop"]["sleep"]["seconds"] == (5 if drains else 105)
    assert spec["terminationGracePeriodSeconds"] > 105


def test_the_image_is_the_roles_or_vllms_or_the_classs_and_never_tercets():
    assert container(image="tercet:2")["image"] == CLASSES["cpu"].spec.scheduling.images.vllm
    spec = {"vllm": {"image": "shared:1"}, "decode": {"image": "own:1"}}
    images = [container(role, **spec)["image"] for role in ("prefill", "decode", "gateway")]
    assert images == ["shared:1", "own:1", "tercet:1"]


def test_a_class_with_no_image_says_so_unless_the_role_has_no_pods():
    with pytest.raises(
        ManifestError, match=re.escape("no vLLM image is known for bare; set spec.prefill.image")
    ):
        render(prefill={"accelerator": "bare"})
    assert (
        container("prefill", prefill={"accelerator": "bare", "replicas": 0})["image"] == container()["image"]
    )


def test_a_pair_that_cannot_work_gives_no_objects():
    with pytest.raises(ManifestError, match="cannot take KV"):
        render(prefill=H100)


def test_kubernetes_expands_nothing_in_arguments():
    args = container(model={"source": "/a/$(HF_TOKEN)"}, vllm={"args": ["--x=$(HF_TOKEN) $$"]})["args"]
    assert (args[1], args[-1]) == ("/a/$$(HF_TOKEN)", "--x=$$(HF_TOKEN) $$$$")


def test_a_variable_of_the_pool_replaces_ours():
    env = container(env=[{"name": "HOME", "value": "/cache"}])["env"]
    assert [it["value"] for it in env if it["name"] == "HOME"] == ["/cache"]


@pytest.mark.parametrize(("role", "peer"), [("prefill", "decode"), ("decode", "prefill")])
@pytest.mark.parametrize(
    ("given", "namespaces"), [(None, ["monitoring"]), ([], []), (["a", "b"], ["a", "b"])]
)
def test_no_port_is_open_to_everyone(role, peer, given, namespaces):
    http, nixl = render(vllm={"metricsNamespaces": given})["NetworkPolicy", f"demo-{role}"]["ingress"]
    gateway, *scrapers = http["from"]
    assert http["ports"] == [{"protocol": "TCP", "port": port} for port in (8000, 9090)]
    assert gateway["podSelector"]["matchLabels"] == {"tercet.dev/pool": "demo", "tercet.dev/role": "gateway"}
    assert [
        it["namespaceSelector"]["matchLabels"]["kubernetes.io/metadata.name"] for it in scrapers
    ] == namespaces
    assert nixl == {
        "from": [{"podSelector": {"matchLabels": {"tercet.dev/pool": "demo", "tercet.dev/role": peer}}}]
    }


@pytest.mark.parametrize("sized", [False, True])
def test_servers_load_the_recorded_commit_of_any_architecture(sized):
    size = {"weightBytes": 2**30, "kvBytesPerToken": 2**16, "maxContext": 8192} if sized else {}
    main = container(records=[{"name": "m", "source": "owner/model", "revision": "c0ffee", **size}])
    assert VllmIdentity.from_name(main["args"][4]).revision == "c0ffee"
    assert f"--kv-cache-memory-bytes={2**30 if sized else 2**32}" in main["args"]
    assert main["resources"]["requests"]["memory"] == ("4096Mi" if sized else "6144Mi")


def test_the_fetch_job_runs_tercet_and_takes_any_architecture():
    pool = with_defaults()
    job = fetch_job(pool, pool.spec.models, CLASSES, pod_specs(render_pool(pool, CLASSES, "tercet:1")))
    (main,) = job["spec"]["template"]["spec"]["containers"]
    assert (main["image"], main["command"]) == ("tercet:1", ["tercet"])
    assert FetchSettings.from_json(variables(main)[SETTINGS_VARIABLE]).any_family
    assert "initContainers" not in job["spec"]["template"]["spec"]


def test_scaling_restarts_no_server():
    assert pod(prefill={"replicas": 2}, decode={"replicas": 5}) == pod()
    assert pod(prefill=H100 | {"replicas": 0}, decode=H100 | {"replicas": 5}) == pod(
        prefill=H100, decode=H100
    )
