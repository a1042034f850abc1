"""Renders a pool as the operator does, for tests of its pods."""

from tercet_core.manifest import parse_accelerator, parse_pool
from tercet_core.resources.accelerator import builtin_accelerators
from tercet_operator.render.defaults import apply_defaults
from tercet_operator.render.pool import pod_specs, render_pool

MODEL = {"name": "m", "source": "owner/model"}
VLLM_IMAGE = {"images": {"vllm": "vllm:v0.35.0"}}
OLDER = {"image": "tercet:recorded", "podVersion": 2}
"""The status of a pool that keeps the pod templates of an earlier release."""


def classes(**scheduling):
    """The built-in classes, and one for each argument."""
    specs = {name: {"scheduling": VLLM_IMAGE | it} for name, it in scheduling.items()}
    own = {name: parse_accelerator({"metadata": {"name": name}, "spec": it}) for name, it in specs.items()}
    return {**builtin_accelerators(), **own}


def pool_of(status=None, **spec):
    metadata = {"name": "p", "namespace": "team", "uid": "u"}
    return parse_pool({"metadata": metadata, "spec": {"models": [MODEL], **spec}, "status": status})


def objects(known=None, **spec):
    known = known or classes()
    return render_pool(apply_defaults(pool_of(**spec), known), known, "tercet:1")


def of_kind(kind, **spec):
    """By role."""
    return {it["metadata"]["labels"]["tercet.dev/role"]: it for it in objects(**spec) if it["kind"] == kind}


def pods(**spec):
    """Each role's pod spec."""
    return pod_specs(objects(**spec))


def on(accelerator, **role):
    return {name: {"accelerator": accelerator, **role} for name in ("prefill", "decode")}
