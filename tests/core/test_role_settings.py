"""What a pool's processes are told."""

from dataclasses import replace
from pathlib import Path

import pytest

from tercet_core.engines.driver import WorkerPlacement
from tercet_core.engines.group import worker_groups
from tercet_core.engines.registry import DRIVERS
from tercet_core.errors import ManifestError
from tercet_core.manifest import parse_pool
from tercet_core.resources.accelerator import builtin_accelerators
from tercet_core.roles import gateway_settings
from tercet_core.settings.process import StaticWorkers, WorkerSettings

MODEL = {"name": "a", "source": "owner/model", "revision": "v2", "maxContext": 99, "chatTemplate": "{{ x }}"}


def pool(**spec):
    return parse_pool({"metadata": {"name": "demo"}, "spec": {"models": [MODEL], **spec}})


def worker_settings(pool, role, accelerator, host):
    group = next(it for it in worker_groups(pool.spec) if it.role == role)
    group = replace(group, spec=group.spec.model_copy(update={"accelerator": accelerator.metadata.name}))
    driver = DRIVERS[group.engine](pool, group, builtin_accelerators())
    driver.validate([None])
    return driver.command(WorkerPlacement(host, 9000), [None]).settings


def worker(role, **spec):
    return worker_settings(pool(**spec), role, builtin_accelerators()["cpu"], host="127.0.0.1")


def gateway(**spec):
    workers = StaticWorkers(decode=("127.0.0.1:1",))
    return gateway_settings(pool(**spec), host="127.0.0.1", workers=workers, keys_dir=Path("/keys"))


def test_each_worker_role_gets_its_own_section():
    spec = {"prefill": {"threads": 3}, "decode": {"kvCache": {"hot": {"size": "1Ki"}}}}
    prefill, decode = worker("prefill", **spec), worker("decode", **spec)
    assert (prefill.threads, prefill.hot_bytes, decode.threads, decode.hot_bytes) == (3, None, None, 1024)
    assert (decode.models[0].revision, decode.models[0].max_context) == ("v2", 99)
    assert WorkerSettings.from_json(decode.to_json()) == decode


@pytest.mark.parametrize("name", ["cpu-torch", "nvidia-h100"])
def test_8_bit_weights_are_refused_where_pytorch_would_run(name):
    models, accelerator = [MODEL | {"weights": "int8"}], builtin_accelerators()[name]
    assert worker("prefill", models=models).models[0].weights == "int8"
    with pytest.raises(ManifestError, match=rf"models\[0\].weights: prefill runs on {name}, .* lacks int8"):
        worker_settings(pool(models=models), "prefill", accelerator, host="")
    assert worker_settings(pool(models=models, prefill={"replicas": 0}), "prefill", accelerator, host="")


@pytest.mark.parametrize("name", ["cpu-torch", "nvidia-h100"])
def test_weight_memory_is_refused_where_pytorch_would_run(name):
    assert worker("decode", decode={"weightMemory": "1Gi"}).weight_bytes == 1 << 30
    with pytest.raises(ManifestError, match=rf"spec\.decode\.weightMemory: decode runs on {name}, "):
        worker_settings(pool(decode={"weightMemory": "1Gi"}), "decode", builtin_accelerators()[name], host="")


def test_only_gateways_get_templates():
    assert gateway().models[0].chat_template == "{{ x }}"
    assert worker("decode").models[0].chat_template is None


def test_keys_are_needed_unless_the_pool_says_not():
    assert gateway().keys_dir == Path("/keys")
    assert gateway(gateway={"auth": {"mode": "none"}}).keys_dir is None


@pytest.mark.parametrize(
    ("size", "count"), [(7, 7), ("7", 7), ("2k", 2000), ("1.5Gi", 3 << 29), ("0.1Ki", 103), ("1E", 10**18)]
)
def test_sizes_are_read_as_kubernetes_reads_them(size, count):
    assert worker("decode", decode={"kvCache": {"hot": {"size": size}}}).hot_bytes == count


@pytest.mark.parametrize(
    ("prefill", "expected"),
    [
        ({}, True),
        ({"replicas": 0}, False),
        ({"autoscale": {"max": 2}}, True),
        ({"autoscale": {"min": 0, "max": 2}}, False),
    ],
)
def test_gateways_expect_prefill_unless_it_may_have_no_pod(prefill, expected):
    spec = {"models": [{"name": "m", "source": "owner/m"}], "prefill": prefill}
    pool = parse_pool({"metadata": {"name": "p"}, "spec": spec})
    settings = gateway_settings(pool, host="", workers=StaticWorkers(decode=()), keys_dir=None)
    assert settings.expects_prefill == expected


@pytest.mark.parametrize(
    ("accelerator", "role", "words"),
    [
        ("nvidia-h100", {"devices": 2}, r"devices: .* torch-cuda uses one GPU"),
        ("cpu", {"devices": 2}, r"devices: .* no resourceName"),
        ("intel-xeon-6", {"kvCache": {"format": "f16"}}, r"kvCache\.format: .* holds only bf16"),
    ],
)
def test_what_a_back_end_cannot_do_is_refused_unless_the_role_has_no_pods(accelerator, role, words):
    classes = builtin_accelerators()
    with pytest.raises(ManifestError, match=rf"^spec\.prefill\.{words}"):
        worker_settings(pool(prefill=role), "prefill", classes[accelerator], host="")
    assert worker_settings(pool(prefill=role | {"replicas": 0}), "prefill", classes[accelerator], host="")
    assert worker_settings(pool(prefill=role), "prefill", classes["sambanova-sn40l"], host="")
