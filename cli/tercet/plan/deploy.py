"""Writes a layout as a manifest, or says why Tercet cannot deploy it, by `tercet validate`'s checks."""

import re
from dataclasses import dataclass
from typing import NamedTuple

from tercet.common.arguments import LatencySlo
from tercet.common.manifests import check_for_cluster
from tercet.plan.efficiency import find_engine
from tercet.plan.layout import CandidateLayout, KvStorage, RoleLayout
from tercet.plan.options import PlanInputs
from tercet.plan.output import Json
from tercet_core.engines.driver import IncompatibleGroupsError
from tercet_core.errors import FieldError
from tercet_core.manifest import InvalidResourceError, parse_pool
from tercet_core.resources.accelerator import AcceleratorClass, builtin_accelerators
from tercet_core.resources.base import API_VERSION
from tercet_core.resources.documents import write_documents
from tercet_core.resources.pool import POOL_KIND


class PlannedManifest(NamedTuple):
    """A layout's manifest with a caution about its engine, or the obstacle to deploying the layout."""

    manifest: str = ""
    obstacle: str = ""
    caution: str = ""


class _EngineChoice(NamedTuple):
    """The engine chosen for a layout, with the fields that it adds to `spec` and to `spec.decode`."""

    name: str
    spec: Json
    decode: Json
    obstacle: str = ""
    caution: str = ""


@dataclass(frozen=True)
class ManifestBuilder:
    """Builds the manifests of one search's layouts."""

    inputs: PlanInputs
    slo: LatencySlo
    storage: KvStorage
    context: int

    def build(self, layout: CandidateLayout) -> PlannedManifest:
        # vLLM is preferred, since the constants were fitted to it. It has no cold tier and no int8.
        needs_own = self.storage.cold or layout.decode.replica.weights == "int8"
        engine = self._own_engine(layout) if needs_own else self._vllm(layout)
        names = dict.fromkeys(role.replica.device.name for role in layout.roles.values())
        used = [self.inputs.classes[name] for name in names]
        pool = self._pool(layout, engine)
        if obstacle := self._obstacle(layout, used, engine) or self._validation_error(pool):
            return PlannedManifest(obstacle=obstacle)
        custom = [it.to_dict() for it in used if it != builtin_accelerators().get(it.metadata.name)]
        return PlannedManifest(write_documents([*custom, pool]), caution=engine.caution)

    def _vllm(self, layout: CandidateLayout) -> _EngineChoice:
        spec = {"vllm": {"args": ["--kv-cache-dtype=fp8"]}} if layout.decode.replica.kv == "fp8" else {}
        decode = {"vllm": {"args": [f"--max-num-seqs={layout.decode.batch}"]}}
        other = "the manifest uses vLLM, but the figures are another engine's; search again without --engine"
        caution = "" if find_engine(self.inputs.engine).deployable else other
        return _EngineChoice("vllm", spec, decode, caution=caution)

    def _own_engine(self, layout: CandidateLayout) -> _EngineChoice:
        replicas = [role.replica for role in layout.roles.values()]
        simple = all(it.count == 1 and "fp8" not in (it.weights, it.kv) for it in replicas)
        limits = "a cold tier or int8 needs Tercet's own engine: its models, one device, no window or fp8"
        obstacle = "" if simple and self.inputs.model.runs_on_tercet else limits
        caution = "the manifest uses Tercet's own engine, which batches 256 and is unmeasured on GPUs"
        return _EngineChoice("tercet", {"profile": layout.profile}, {}, obstacle, caution)

    def _obstacle(self, layout: CandidateLayout, used: list[AcceleratorClass], engine: _EngineChoice) -> str:
        for accelerator in used:
            scheduling = accelerator.spec.scheduling
            if scheduling.needs_vendor_image and not getattr(scheduling.images, engine.name):
                return f"{accelerator.metadata.name} needs an engine from its vendor"
        if any(role.replica.device.spans_nodes(role.replica.count) for role in layout.roles.values()):
            return "a replica would span nodes"
        if self.inputs.model.stored_as not in ("bf16", self.inputs.weights):
            return f"it needs a checkpoint in {self.inputs.weights}"
        return engine.obstacle

    def _validation_error(self, pool: Json) -> str:
        try:
            check_for_cluster(parse_pool(pool), self.inputs.classes)
        except InvalidResourceError as error:
            return error.errors[0].message
        except FieldError as error:
            if isinstance(error, IncompatibleGroupsError) and "--attention-backend" in error.settings:
                return "vLLM hands no KV between devices with different attention back ends"
            return error.message
        return ""

    def _pool(self, layout: CandidateLayout, engine: _EngineChoice) -> Json:
        model, weights = self.inputs.model, self.inputs.weights
        name = re.sub("[^a-z0-9]+", "-", model.name.lower())[:30].strip("-")
        name = name if name[:1].isalpha() else f"pool-{name}".strip("-")
        entry: Json = {
            "name": re.sub(r"[^-.\w]|^[-._]", "x", model.name[:60], flags=re.ASCII) or name,
            "source": model.source,
            "maxContext": min(self.context, layout.longest_request),
        }
        spec: Json = {
            "engine": engine.name,
            "models": [entry | ({} if weights == model.stored_as else {"weights": weights})],
            "slo": {"ttft": _duration(self.slo.ttft), "tpot": _duration(self.slo.tpot)},
            "prefill": self._role(layout.prefill, reads_prompts=True) if layout.prefill else {"replicas": 0},
            "decode": self._role(layout.decode, reads_prompts=not layout.prefill) | engine.decode,
            **engine.spec,
        }
        return {"apiVersion": API_VERSION, "kind": POOL_KIND, "metadata": {"name": name}, "spec": spec}

    def _role(self, role: RoleLayout, reads_prompts: bool) -> Json:
        sizes = {"warm": self.storage.warm, "cold": self.storage.cold}
        tiers = {tier: {"size": f"{-(-size // 2**20)}Mi"} for tier, size in sizes.items() if size}
        has_tiers = tiers and reads_prompts and role.replica.device.has_lower_tiers
        return role.to_dict() | ({"kvCache": tiers} if has_tiers else {})


def _duration(seconds: float) -> str:
    return f"{seconds:g}s" if seconds >= 1 else f"{round(seconds * 1000, 3):g}ms"
