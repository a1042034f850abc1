"""Writes a layout as a manifest, or says why Tercet cannot deploy it, by `tercet validate`'s checks."""

import re
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from tercet.common.arguments import LatencySlo
from tercet.common.manifests import check_for_cluster
from tercet.plan.efficiency import find_engine
from tercet.plan.layout import CandidateLayout, KvStorage, RoleLayout
from tercet.plan.options import PlanInputs
from tercet.plan.output import Json
from tercet_core.engines.driver import IncompatibleGroupsError
from tercet_core.engines.registry import enabled_drivers
from tercet_core.errors import FieldError
from tercet_core.manifest import InvalidResourceError, parse_pool
from tercet_core.models.checkpoint import Checkpoint
from tercet_core.resources.accelerator import AcceleratorClass, builtin_accelerators
from tercet_core.resources.base import API_VERSION
from tercet_core.resources.documents import write_documents
from tercet_core.resources.pool import POOL_KIND, InferencePool

_QUANTISED_AT_LOAD = ("fp8", "int8")


class PlannedManifest(NamedTuple):
    """A layout's manifest with a caution about its engine, or the obstacle to deploying the layout."""

    manifest: str = ""
    obstacle: str = ""
    caution: str = ""


class _EngineChoice(NamedTuple):
    """The engine chosen for a layout, with the fields that it adds to `spec` and to each role."""

    name: str
    spec: Json
    roles: dict[str, Json]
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
        engine = self._engine(layout)
        names = dict.fromkeys(role.replica.device.name for role in layout.roles.values())
        used = [self.inputs.classes[name] for name in names]
        pool = self._pool(layout, engine)
        if obstacle := self._obstacle(layout, used, engine) or self._validation_error(pool):
            return PlannedManifest(obstacle=obstacle)
        custom = [it.to_dict() for it in used if it != builtin_accelerators().get(it.metadata.name)]
        return PlannedManifest(write_documents([*custom, pool]), caution=engine.caution)

    def divides_model(self, layout: CandidateLayout) -> bool:
        """Whether the engine can split the model's heads so, and hand KV over. `build` checks the rest."""
        if layout.from_vendor_figures:
            return True
        try:
            self._check_division(parse_pool(self._pool(layout, self._engine(layout))))
        except InvalidResourceError:
            return True
        except FieldError:
            return False
        return True

    def _check_division(self, pool: InferencePool) -> None:
        for driver in enabled_drivers(pool, self.inputs.classes):
            driver.validate_checkpoint(self._checkpoint)

    @cached_property
    def _checkpoint(self) -> Checkpoint:
        """With no size: the planner's own test of what fits is stricter, and knows `--weights`."""
        return Checkpoint.of(self.inputs.model.config).model_copy(update={"stored_bytes": None})

    def _engine(self, layout: CandidateLayout) -> _EngineChoice:
        """vLLM is preferred, since the constants were fitted to it. It has no cold tier and no int8."""
        needs_own = self.storage.cold or layout.decode.replica.weights == "int8"
        return self._own_engine(layout) if needs_own else self._vllm(layout)

    def _vllm(self, layout: CandidateLayout) -> _EngineChoice:
        spec = {"vllm": {"args": ["--kv-cache-dtype=fp8"]}} if layout.decode.replica.kv == "fp8" else {}
        args = {"prefill": [], "decode": [f"--max-num-seqs={layout.decode.batch}"]}
        for name, role in layout.roles.items():
            if role.replica.device.dataflow:  # Its compiled model spans the devices, so vLLM sees one.
                args[name].append("--tensor-parallel-size=1")
        roles = {name: {"vllm": {"args": own}} for name, own in args.items() if own}
        other = "the manifest uses vLLM, but the figures are another engine's; search again without --engine"
        caution = "" if find_engine(self.inputs.engine).deployable else other
        return _EngineChoice("vllm", spec, roles, caution=caution)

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
        if any(role.replica.count % role.replica.nodes for role in layout.roles.values()):
            return "a replica's nodes would have unequal numbers of devices"
        stored, weights = self.inputs.model.stored_as, self.inputs.weights
        if stored != weights and (stored != "bf16" or weights not in _QUANTISED_AT_LOAD):
            return f"it needs a checkpoint in {weights}"
        return engine.obstacle

    def _validation_error(self, pool: Json) -> str:
        try:
            check_for_cluster(parsed := parse_pool(pool), self.inputs.classes)
            self._check_division(parsed)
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
        roles = {
            name: self._role(role, reads_prompts=name == "prefill" or not layout.prefill)
            | engine.roles.get(name, {})
            for name, role in layout.roles.items()
        }
        spec: Json = {
            "engine": engine.name,
            "models": [entry | ({} if weights == model.stored_as else {"weights": weights})],
            "slo": {"ttft": _duration(self.slo.ttft), "tpot": _duration(self.slo.tpot)},
            "prefill": {"replicas": 0},
            **roles,
            **engine.spec,
        }
        return {"apiVersion": API_VERSION, "kind": POOL_KIND, "metadata": {"name": name}, "spec": spec}

    def _role(self, role: RoleLayout, reads_prompts: bool) -> Json:
        sizes = {"warm": self.storage.warm, "cold": self.storage.cold}
        tiers = {tier: {"size": f"{-(-size // 2**20)}Mi"} for tier, size in sizes.items() if size}
        has_tiers = tiers and reads_prompts and role.replica.device.has_lower_tiers
        in_pod = {"devices": role.replica.count // role.replica.nodes}
        return role.to_dict() | in_pod | ({"kvCache": tiers} if has_tiers else {})


def _duration(seconds: float) -> str:
    return f"{seconds:g}s" if seconds >= 1 else f"{round(seconds * 1000, 3):g}ms"
