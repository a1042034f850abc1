"""Which pods get the pool's credentials, and that their settings point at them."""

import json

import pytest

from tercet_core.errors import ManifestError
from tercet_core.manifest import parse_pool
from tercet_core.resources.accelerator import builtin_accelerators
from tercet_core.settings.process import GRPC_PORT, CredentialSettings
from tercet_operator.controller.references import referenced_objects
from tercet_operator.kube.kinds import SECRET
from tercet_operator.render.credentials import managed_secrets
from tercet_operator.render.fetch import fetch_job
from tercet_operator.render.pool import pod_specs, render_pool

TLS = {"mutualTls": {"secretName": "certificate"}}


def rendered(**spec):
    spec = {"models": [{"name": "m", "source": "owner/model"}], "tools": {"builtin": ["python"]}, **spec}
    pool = parse_pool({"metadata": {"name": "demo", "namespace": "team"}, "spec": spec})
    return pool, render_pool(pool, builtin_accelerators(), "tercet:1")


@pytest.mark.parametrize(
    ("spec", "certificate"),
    [({}, "demo-members-tls"), (TLS, "certificate"), ({"mutualTls": {"enabled": False}}, None)],
)
@pytest.mark.parametrize("role", ["gateway", "prefill", "decode", "tools"])
def test_each_role_finds_the_credentials_where_its_settings_say(role, spec, certificate):
    pool, objects = rendered(**spec)
    pod = pod_specs(objects)[role]
    (main,) = pod["containers"]
    given = [it["value"] for it in main["env"] if it["name"] == "TERCET_SETTINGS"]
    given += [it["data"]["settings.json"] for it in objects if it["kind"] == "ConfigMap"]
    trust = CredentialSettings(**json.loads(given[0])["trust"])
    secrets = {it["name"]: it["secret"]["secretName"] for it in pod["volumes"] if "secret" in it}
    mounted = {it["mountPath"]: secrets.get(it["name"]) for it in main["volumeMounts"]}
    assert mounted[str(trust.secrets_dir)] == "demo-members" in managed_secrets(pool)
    assert (mounted.get(str(trust.tls_dir)), trust.tls_name) == (
        (certificate, "demo.team.svc") if certificate else (None, "")
    )
    if role != "gateway":
        ports = {probe["grpc"]["port"] for name, probe in main.items() if name.endswith("Probe")}
        assert ports == {trust.health_port if certificate else GRPC_PORT}


@pytest.mark.parametrize("spec", [{}, TLS, {"engine": "vllm"}])
def test_the_fetch_job_gets_none(spec):
    pool, objects = rendered(**spec)
    pods = pod_specs(objects)
    assert (SECRET, "demo-members") in referenced_objects(pods["decode"])
    assert not list(referenced_objects(fetch_job(pool, [], builtin_accelerators(), pods)))


def test_vllm_can_have_no_key_but_the_pools():
    with pytest.raises(ManifestError, match="remove VLLM_API_KEY"):
        rendered(engine="vllm", env=[{"name": "VLLM_API_KEY", "value": "mine"}])
