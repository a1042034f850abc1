"""The operator's real process, on a cluster that is too old for Dynamic Resource Allocation."""

import asyncio

from support.faulty_api import operator_of, running_api
from support.rendering import MODEL


async def test_only_a_pool_that_claims_devices_fails_and_it_keeps_its_pods(tmp_path):
    def put(plural, kind, spec, **metadata):
        api.put(
            plural, {"apiVersion": "tercet.dev/v1alpha1", "kind": kind, "metadata": metadata, "spec": spec}
        )

    def put_class(**scheduling):
        put("acceleratorclasses", "AcceleratorClass", {"scheduling": scheduling}, name="gpu")

    async def reports(reason):
        async with asyncio.timeout(60):
            while True:
                ready = api.objects["inferencepools", "p"].get("status", {}).get("conditions", [{}])[0]
                if ready.get("reason") == reason:
                    return ready["message"]
                await asyncio.sleep(0.02)

    def deployments():
        return [api.objects["deployments", f"p-{role}"]["spec"] for role in ("prefill", "decode", "gateway")]

    async with running_api() as api:
        api.absent = {"resource.k8s.io"}
        put_class(resourceName="nvidia.com/gpu")
        spec = {"models": [MODEL], "prefill": {"accelerator": "gpu"}, "decode": {"accelerator": "gpu"}}
        put("inferencepools", "InferencePool", spec, name="p", namespace="team")
        async with operator_of(api, tmp_path, resync_seconds=0.5):
            await reports("FetchingModels")
            before = deployments()
            put_class(deviceClassName="gpu.nvidia.com")
            assert "does not serve resource.k8s.io/v1" in await reports("MissingApi")
            assert deployments() == before
