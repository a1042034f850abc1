"""A pool whose decode replicas have several pods, which run the real launcher around a stand-in for vLLM."""

from collections import defaultdict
from pathlib import Path

from harness import tiny
from harness.kubectl import core
from harness.pool import Pool

STAND_IN = Path(__file__).with_name("vllm_stand_in.py")
FAILING = {"args": ["--seed=13"]}
"""With these, the stand-in's followers exit."""


def apply_pool(pool: Pool, image, **decode):
    pool.kubectl.apply(core("ConfigMap", "stand-in", data={"vllm": STAND_IN.read_text()}))
    spec = tiny.roles(1)
    pod = spec["decode"]["podTemplate"]["spec"]
    pod["volumes"] = [
        *pod["volumes"],
        {"name": "bin", "configMap": {"name": "stand-in", "defaultMode": 0o555}},
    ]
    (main,) = pod["containers"]
    mount = {"name": "bin", "mountPath": "/usr/local/sbin"}
    main["volumeMounts"] = [*main["volumeMounts"], mount]
    pod |= decode.pop("pod", {})
    spec["decode"] |= {"nodes": 2, "resources": {"requests": {"cpu": "1m", "memory": "64Mi"}}} | decode
    pool.apply(
        **spec | {"prefill": {"replicas": 0}, "tools": None},
        engine="vllm",
        vllm={"image": image},
        drainTimeout="10s",
    )


def replicas(pool: Pool):
    """The pods of each of decode's StatefulSets, without those that are stopping."""
    pods = defaultdict(list)
    for _, pod in sorted(pool.pods("decode").items()):
        pods[pod["metadata"]["labels"].get("tercet.dev/replica")].append(pod)
    sets = pool.kubectl.list("statefulsets", f"tercet.dev/pool={pool.name}")
    return {it["metadata"]["name"]: pods[it["metadata"]["name"]] for it in sets}


def listed(pool: Pool):
    """The pods that gateways find."""
    slices = pool.kubectl.list("endpointslices", f"kubernetes.io/service-name={pool.name}-decode")
    endpoints = (it for each in slices for it in each["endpoints"] or ())
    return {it["targetRef"]["name"] for it in endpoints if it["conditions"]["ready"]}


def summary(pool: Pool):
    return pool.kubectl.get(pool.target)["status"].get("decode", {}).get("summary")
