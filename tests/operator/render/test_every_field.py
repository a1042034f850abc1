"""No field of a manifest is accepted and then ignored.

Each field of the models is changed in turn, in pools on each engine and back end. The change must be refused,
or alter what is rendered, what the autoscaler decides, or what the planner knows of a device.
"""

import copy
import re
from pathlib import Path
from typing import Literal, get_args, get_origin

import pytest

from tercet.plan.devices import device_of
from tercet_core.engines.images import require_vendor_images
from tercet_core.errors import ManifestError
from tercet_core.manifest import parse_accelerator, parse_pool
from tercet_core.resources.accelerator import AcceleratorSpec, builtin_accelerators
from tercet_core.resources.base import Section
from tercet_core.resources.pool import PoolSpec
from tercet_core.settings import process
from tercet_core.settings.reports import GatewayLoad, PoolLoad, ToolReport, WorkerLoad
from tercet_operator.autoscale.policy import ScaleTarget, ScalingState, decide
from tercet_operator.render.defaults import apply_defaults
from tercet_operator.render.pool import render_pool
from tercet_operator.render.replicas import with_every_replica
from tercet_operator.status.pod_reports import ToolReports

ROOT = Path(__file__).parents[3]
VALUES = (
    *(2, 7000, True, False, 2.5),
    *(
        "other",
        "3Gi",
        "128Ki",
        "7m",
        "example.com/other",
        "/other",
        "http://other/mcp",
        "cpu-torch",
        "intel-xeon-6",
    ),
    *([], ["--seed=1"], ["other"], ["10.0.0.0/8"], ["*"]),
    *(["IPv6"], {"cpu": "37"}, {"metadata": {"labels": {"a": "b"}}}),
)
"""Each field takes at least one of these, unless it has a choice of its own."""
CREDITS = re.compile(r"capabilities\.(product|sources\.)")
"""These tell a reader where a class's figures come from."""
DERIVED = ("parallelism", "tensor")
"""Its one valid value follows from other fields. `support.vllm_pools` has the refusal of others."""

SECRET = {"secretKeyRef": {"name": "s", "key": "k"}}
SERVERS = [
    {"name": "a", "url": "http://a/mcp", "headers": [{"name": "A", "valueFrom": SECRET}]},
    {"name": "b", "url": "http://b/mcp", "headers": [{"name": "B", "value": "b"}]},
    {"name": "d", "command": ["d"], "paths": [{"path": "/data"}]},
    {"name": "c", "command": ["c"], "env": [{"name": "C", "valueFrom": SECRET}, {"name": "D", "value": "d"}]},
]
SOURCES = [
    SECRET,
    {"configMapKeyRef": {"name": "c", "key": "k"}},
    {"fieldRef": {"fieldPath": "metadata.name"}},
    {"resourceFieldRef": {"resource": "limits.cpu"}},
]
TIERS = {"warm": {"size": "1Gi"}, "cold": {"size": "1Gi"}}
SCALED = {"autoscale": {"max": 8, "scaleDownAfter": "30s"}}
EVERY_SECTION = {
    "env": [{"name": "V"}, *({"name": f"V{n}", "valueFrom": it} for n, it in enumerate(SOURCES))],
    "prefill": SCALED | {"kvCache": TIERS},
    "decode": SCALED | {"kvCache": TIERS},
    "tools": SCALED | {"builtin": ["python"], "mcpServers": SERVERS},
    "gateway": {"service": {"type": "LoadBalancer"}, "tenants": [{"name": "a", "maxConcurrency": 1}]},
}


def on(accelerator, **role):
    return {name: {"accelerator": accelerator, **role} for name in ("prefill", "decode")}


POOLS = {
    "every section": EVERY_SECTION,
    "fused": {"tools": {"builtin": ["python"]}},
    "torch": on("cpu-torch"),
    "torch-cuda": on("nvidia-h100"),
    "a vendor's back end": on("sambanova-sn40l", image="vendor:1"),
    "vLLM on CPUs": {"engine": "vllm", "vllm": {"checkPair": False}, "networkPolicy": {"enabled": False}},
    "vLLM on several nodes": {
        "engine": "vllm",
        "vllm": {"checkPair": False},
        **on("nvidia-h100", nodes=2),
    },
    "vLLM on GPUs": {
        "engine": "vllm",
        "models": [{"name": "m", "source": "a/b", "adapters": [{"name": "a", "source": "a/c"}]}],
        **on("nvidia-h100", kvCache={"warm": {"size": "1Gi"}}),
    },
}
CLASS = {
    "scheduling": {"tolerations": [{"key": "a"}]},
    "capabilities": {
        "memory": [
            {"name": "sram", "size": "1Gi", "gigabytesPerSecond": 9},
            {"name": "hbm", "size": "8Gi", "gigabytesPerSecond": 5},
        ],
        "teraflops": {"bf16": 1},
    },
}


def _within(annotation):
    yield annotation
    for argument in get_args(annotation):
        yield from _within(argument)


def fields(model, path=()):
    """The path to each field that is no section, with the values to try in it. `[]` stands for any item."""
    for field in model.model_fields.values():
        types, here = list(_within(field.annotation)), (*path, field.alias)
        if section := next((it for it in types if isinstance(it, type) and issubclass(it, Section)), None):
            yield from fields(section, (*here, "[]") if list in map(get_origin, types) else here)
        elif here[-2:] != DERIVED:
            choices = [choice for it in types if get_origin(it) is Literal for choice in get_args(it)]
            yield here, (*choices, *VALUES)


def places(section, path):
    """Where a field is, or could be added. In a list, that is in each item that it has."""
    match path:
        case [name]:
            yield (name,)
        case [name, "[]", *rest]:
            for index, item in enumerate(section.get(name, [])):
                yield from ((name, index, *place) for place in places(item, rest))
        case [name, *rest]:
            yield from ((name, *place) for place in places(section.get(name, {}), rest))


def changed(spec, place, value):
    step, *rest = place
    result = copy.copy(spec)
    inner = spec[step] if isinstance(step, int) else spec.get(step, {})
    result[step] = changed(inner, rest, value) if rest else value
    return result


def sizes_chosen(spec):
    """By the autoscaler, for roles of five pods, as an idle minute passes."""
    idle = PoolLoad(own=GatewayLoad(), workers=WorkerLoad(prefill_workers=5, decode_workers=5), complete=True)
    tools = ToolReports([ToolReport(pool="p")], complete=True)
    sizes = {role: ScaleTarget(it.autoscale, 5) for role, it in spec.scalable().items() if it.autoscale}
    first, memory = decide(sizes, spec.slo, idle, ScalingState(), 0, tools)
    return first, decide(sizes, spec.slo, idle, memory, 60, tools)[0]


def pool_effects(spec, classes=None):
    """The pool as it was understood, and what follows from it."""
    classes = classes or builtin_accelerators()
    pool = parse_pool({"metadata": {"name": "p"}, "spec": spec})
    require_vendor_images(pool, classes)
    objects = render_pool(apply_defaults(pool, classes), classes, "tercet:1")
    return pool, (with_every_replica(pool, objects), sizes_chosen(pool.spec))


def class_effects(spec):
    own = parse_accelerator({"metadata": {"name": "own"}, "spec": spec})
    effects = [device_of(own)]
    for engine in ("tercet", "vllm"):
        try:
            pool = with_model({"engine": engine, **on("own")})
            effects.append(pool_effects(pool, {"own": own})[1])
        except ManifestError as error:
            effects.append(str(error))
    return own, effects


def with_model(spec):
    return {"models": [{"name": "m", "source": "owner/model"}], **spec}


def survey(model, spec, effects):
    """For each field that can be changed in this spec, whether a change had an effect."""
    understood, before = effects(spec)
    found = {}
    for path, values in fields(model):
        name = ".".join(path).replace(".[]", "")
        for place, value in ((place, value) for place in places(spec, path) for value in values):
            try:
                other, after = effects(changed(spec, place, value))
            except ManifestError:
                continue
            if other != understood:
                found[name] = after != before
            if found.get(name):
                break
    return found


def names(model):
    return {".".join(path).replace(".[]", "") for path, _ in fields(model)}


@pytest.fixture(scope="module")
def surveys():
    return {name: survey(PoolSpec, with_model(spec), pool_effects) for name, spec in POOLS.items()}


@pytest.mark.parametrize("pool", POOLS)
def test_a_pool_ignores_no_field_that_it_accepts(surveys, pool):
    assert [name for name, matters in surveys[pool].items() if not matters] == []


def test_each_field_of_a_pool_matters_to_some_pool(surveys):
    assert {name for found in surveys.values() for name in found if found[name]} == names(PoolSpec)


def test_each_field_of_a_class_matters_to_pods_or_to_the_planner():
    claimed = CLASS | {"scheduling": {"deviceClassName": "a"}}
    found = survey(AcceleratorSpec, claimed, class_effects) | survey(AcceleratorSpec, CLASS, class_effects)
    assert [name for name in names(AcceleratorSpec) if not found.get(name) and not CREDITS.match(name)] == []


def test_each_setting_that_is_rendered_is_read_by_a_process():
    """Otherwise a field could alter a pod's settings and nothing else."""
    files = [path for folder in ("core", "gateway", "workers") for path in ROOT.glob(f"{folder}/**/*.py")]
    makers = {"resources", "roles", "engines"}
    source = "".join(it.read_text() for it in files if makers.isdisjoint(it.relative_to(ROOT).parts))
    unread = {
        name
        for kind in vars(process).values()
        if isinstance(kind, type) and issubclass(kind, process.Settings)
        for name in kind.model_fields
        if not re.search(rf"\.{name}\b", source)
    }
    assert not unread
