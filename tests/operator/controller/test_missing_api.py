"""The operator's real process, on a cluster that is too old for Dynamic Resource Allocation."""

import asyncio

import pytest

from support.faulty_api import operator_of, running_api
from support.rendering import MODEL


@pytest.mark.parametrize("nodes", [1, 2])
async def test_only_a_pool_that_claims_devices_fails_and_it_keeps_its_pods(tmp_path, nodes):
    def put(plural, kind, spec, **metadata):
        api.put(
            plural, {"apiVersion": "tercet.dev/v1alpha1", "kind": kind, "metadata": metadata, "spec": spec}
        )

    def put_class(name, **scheduling):
        put("acceleratorclasses", "AcceleratorClass", {"scheduling": scheduling}, name=name)

    async def reports(reason):
        async with asyncio.timeout(60):
            while True:
                ready = api.objects["inferencepools", "p"].get("status", {}).get("conditions", [{}])[0]
                if ready.get("reason") == reason:
                    return ready["message"]
                await asyncio.sleep(0.02)

    def deployments():
        return {
            key: it["spec"] for key, it in api.objects.items() if key[0] in ("deployments", "statefulsets")
        }

    async with running_api() as api:
        api.absent = {"resource.k8s.io"}
        put_class("gpu", resourceName="nvidia.com/gpu")
        put_class("claimed", deviceClassName="gpu.nvidia.com")
        spec = {"models": [MODEL], "prefill": {"accelerator": "gpu"}, "decode": {"accelerator": "gpu"}}
        if nodes > 1:
            decode = {"accelerator": "gpu", "nodes": nodes}
            spec |= {
                "engine": "vllm",
                "vllm": {"image": "vllm:1"},
                "prefill": {"replicas": 0},
                "decode": decode,
            }
        put("inferencepools", "InferencePool", spec, name="p", namespace="team")
        async with operator_of(api, tmp_path, resync_seconds=0.5):
            await reports("FetchingModels")
            before = deployments()
            edit = {"decode": spec["decode"] | {"accelerator": "claimed"}, "gateway": {"replicas": 3}}
            put("inferencepools", "InferencePool", spec | edit, name="p", namespace="team")
            assert "does not serve resource.k8s.io/v1" in await reports("MissingApi")
            assert deployments() == before
