"""A layout as a manifest, or the reason why Tercet cannot deploy it. The judge is `tercet validate`'s."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from tercet.common.manifests import check_for_cluster
from tercet.common.slo import LatencySlo
from tercet.plan.layout import CandidateLayout, KvStorage, RoleLayout
from tercet.plan.models import PlannedModel
from tercet.plan.output import Json
from tercet_core.engines.driver import IncompatibleGroupsError
from tercet_core.errors import FieldError
from tercet_core.manifest import InvalidResourceError, parse_pool
from tercet_core.resources.accelerator import AcceleratorClass, builtin_accelerators
from tercet_core.resources.base import API_VERSION
from tercet_core.resources.documents import write_documents
from tercet_core.resources.pool import POOL_KIND


class PlannedManifest(NamedTuple):
    manifest: str = ""
    obstacle: str = ""
    engine: str = ""


@dataclass(frozen=True)
class ManifestBuilder:
    model: PlannedModel
    classes: Mapping[str, AcceleratorClass]
    slo: LatencySlo
    storage: KvStorage
    context: int

    def deploy(self, layout: CandidateLayout) -> PlannedManifest:
        """On vLLM, whose speed the constants know. Only Tercet's own engine has a cold tier and int8."""
        replicas = [role.replica for role in layout.roles.values()]
        engine = "tercet" if self.storage.cold or replicas[0].weights == "int8" else "vllm"
        used = [self.classes[name] for name in dict.fromkeys(it.device.name for it in replicas)]
        for accelerator in used:
            scheduling = accelerator.spec.scheduling
            if scheduling.needs_vendor_image and not getattr(scheduling.images, engine):
                return PlannedManifest(
                    obstacle=f"{accelerator.metadata.name} needs an engine from its vendor"
                )
        if any(it.device.spans_nodes(it.count) for it in replicas):
            return PlannedManifest(obstacle="a replica would span nodes")
        if self.model.stored_as not in ("bf16", replicas[0].weights):
            return PlannedManifest(obstacle=f"it needs a checkpoint in {replicas[0].weights}")
        simple = all(it.count == 1 and "fp8" not in (it.weights, it.kv) for it in replicas)
        if engine == "tercet" and not (simple and self.model.runs_on_tercet):
            return PlannedManifest(
                obstacle="a cold tier or int8 needs Tercet's own engine: a dense model on one device, no fp8"
            )
        pool = self._pool(layout, engine)
        try:
            check_for_cluster(parse_pool(pool), self.classes)
        except InvalidResourceError as error:
            return PlannedManifest(obstacle=error.errors[0].message)
        except FieldError as error:
            if isinstance(error, IncompatibleGroupsError) and "--attention-backend" in error.settings:
                return PlannedManifest(
                    obstacle="vLLM hands no KV between devices with different attention back ends"
                )
            return PlannedManifest(obstacle=error.message)
        own = [it.to_dict() for it in used if it != builtin_accelerators().get(it.metadata.name)]
        return PlannedManifest(write_documents([*own, pool]), engine=engine)

    def _pool(self, layout: CandidateLayout, engine: str) -> Json:
        name = re.sub("[^a-z0-9]+", "-", self.model.name.lower())[:30].strip("-")
        name = name if name[:1].isalpha() else f"pool-{name}".strip("-")
        weights = layout.decode.replica.weights
        model: Json = {
            "name": re.sub(r"[^-.\w]|^[-._]", "x", self.model.name[:60], flags=re.ASCII) or name,
            "source": self.model.source,
            "maxContext": min(self.context, layout.longest_request),
        }
        spec: Json = {
            "engine": engine,
            "models": [model | ({} if weights == self.model.stored_as else {"weights": weights})],
            "slo": {"ttft": _duration(self.slo.ttft), "tpot": _duration(self.slo.tpot)},
            "prefill": {"replicas": 0},
        }
        spec |= {
            key: self._role(role, role is (layout.prefill or layout.decode))
            for key, role in layout.roles.items()
        }
        if layout.decode.replica.kv == "fp8":
            spec["vllm"] = {"args": ["--kv-cache-dtype=fp8"]}
        if engine == "vllm":
            spec["decode"]["vllm"] = {"args": [f"--max-num-seqs={layout.decode.batch}"]}
        else:
            spec["profile"] = layout.profile
        return {"apiVersion": API_VERSION, "kind": POOL_KIND, "metadata": {"name": name}, "spec": spec}

    def _role(self, role: RoleLayout, reads_prompts: bool) -> Json:
        section: Json = {
            "accelerator": role.replica.device.name,
            "devices": role.replica.count,
            "replicas": role.replicas,
        }
        sizes = (
            {"warm": self.storage.warm, "cold": self.storage.cold}
            if reads_prompts and role.replica.device.has_lower_tiers
            else {}
        )
        tiers = {tier: {"size": f"{-(-size // 2**20)}Mi"} for tier, size in sizes.items() if size}
        return section | ({"kvCache": tiers} if tiers else {})


def _duration(seconds: float) -> str:
    return f"{seconds:g}s" if seconds >= 1 else f"{round(seconds * 1000, 3):g}ms"
