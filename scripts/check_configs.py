"""Checks that each real `*_config.json` in a folder loads wherever a vLLM pool reads one.

Each config gets a vocabulary of single bytes, and goes through the gateway, the fetch Job, the operator's
rendering and the memory check of `tercet up`. None of those may fail. The planner and Tercet's own engine may
refuse it, and their reasons are printed. A planned size is compared with transformers' model, if it has one.
"""

import argparse
import json
import shutil
import sys
import tempfile
from collections import Counter
from contextlib import suppress
from pathlib import Path

import torch
import transformers

from tercet.plan.devices import device_of
from tercet.plan.formats import stored_as
from tercet.plan.layout import CandidateLayout, RoleLayout
from tercet.plan.models import load_model
from tercet.plan.predict import predict
from tercet.plan.replica import Replica
from tercet.plan.steady import Load
from tercet_core.engines.registry import enabled_drivers
from tercet_core.errors import TercetError, UnsupportedModelError
from tercet_core.manifest import parse_pool
from tercet_core.models.config import ModelConfig
from tercet_core.models.fetch import FetchSettings, fetch_all
from tercet_core.models.ranks import RankedVocabulary
from tercet_core.resources.accelerator import builtin_accelerators
from tercet_core.resources.status import ModelStatus
from tercet_core.settings.process import ModelSettings
from tercet_gateway.serving.findings import model_findings
from tercet_gateway.text.model import ModelText
from tercet_operator.render.defaults import apply_defaults
from tercet_operator.render.pool import render_pool
from tercet_operator.status.writer import with_status

_SUFFIX = "_config.json"
_CLASSES = builtin_accelerators()
_TOLERANCE = 0.01


def serve(folder: Path, counts: Counter[str]) -> str:
    model = ModelSettings(name="m", source=str(folder))
    text = ModelText(folder, model.name)
    (fetched,) = fetch_all(FetchSettings(models=(model,), any_family=True)).models
    sizes = zip(("weight_bytes", "kv_bytes_per_token", "max_context"), fetched.size or (), strict=False)
    record = ModelStatus.model_validate({"name": "m", "source": model.source, **dict(sizes)}, by_name=True)
    for accelerator in ("cpu", "nvidia-h200"):
        role = {"accelerator": accelerator}
        spec = {
            "engine": "vllm",
            "models": [{"name": "m", "source": model.source}],
            "vllm": {"image": "vllm"},
        }
        pool = parse_pool({"metadata": {"name": "p"}, "spec": spec | {"prefill": role, "decode": role}})
        render_pool(apply_defaults(with_status(pool, models=[record]), _CLASSES), _CLASSES, "tercet")
        for driver in enabled_drivers(pool, _CLASSES):
            driver.local_memory([folder])
    found = model_findings(model, text)
    engines = [it.backend or it.engine for it in found.engines if it.runs]
    counts.update(["served", *(f"for {name}" for name in engines)])
    ends = ",".join(map(str, sorted(text.stop_tokens))) or "unstated"
    return f"{text.vocabulary_size} tokens, context {found.context}, ends {ends}; {', '.join(engines)}"


def plan(folder: Path, counts: Counter[str]) -> str:
    try:
        model = load_model(str(folder)).config
    except UnsupportedModelError as error:
        counts["refused by the planner"] += 1
        return str(error).replace(f" for {folder}", "")
    replica = Replica.of(model, device_of(_CLASSES["nvidia-b200"]), 32, stored_as(model), "auto", "vllm")
    tpot = predict(CandidateLayout(RoleLayout(replica, 1)), Load(4096, 1024, 16)).tpot
    counts["planned"] += 1
    line = f"{model.parameters / 1e9:.1f}B parameters, {1000 * tpot:.1f} ms a token on 32 B200"
    if real := parameters_in_transformers(model):
        if abs(model.parameters / real - 1) > _TOLERANCE:
            raise TercetError(f"{line}, but transformers makes {real / 1e9:.1f}B")
        counts["within 1% of transformers"] += 1
    return line


def parameters_in_transformers(config: ModelConfig) -> int | None:
    """Those of the language model. None if transformers cannot build it."""
    if config.first_key("routed_expert_hidden_size"):  # It would ignore Kimi K3's narrower experts.
        return None
    fields = {key: it for key, it in config.fields.items() if key not in ("auto_map", "quantization_config")}
    with suppress(Exception), torch.device("meta"):
        text = transformers.AutoConfig.for_model(**fields).get_text_config()
        layers: int = transformers.AutoModel.from_config(text).num_parameters()
        return layers + (0 if config.tied_embeddings else config.vocabulary_size * config.hidden_size)
    return None


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="has files named NAME_config.json")
    files = sorted(parser.parse_args().folder.glob(f"*{_SUFFIX}"))
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    vocabulary = RankedVocabulary([bytes([byte]) for byte in range(256)], 0, ".", {}).to_tokenizer()
    counts: Counter[str] = Counter()
    for file in (it for it in files if not it.name.endswith(f"hf_quant{_SUFFIX}")):
        print(file.name.removesuffix(_SUFFIX))
        with tempfile.TemporaryDirectory() as name:
            shutil.copy(file, (folder := Path(name)) / "config.json")
            (folder / "tokenizer.json").write_text(json.dumps(vocabulary))
            for check in (serve, plan):
                try:
                    print(f"  {check(folder, counts)}")
                except TercetError as error:
                    print(f"  FAILED: {error}")
                    counts["failed"] += 1
    print(", ".join(f"{count} {what}" for what, count in counts.items()) or f"no *{_SUFFIX} found")
    return int(not counts or "failed" in counts)


if __name__ == "__main__":
    sys.exit(main())
