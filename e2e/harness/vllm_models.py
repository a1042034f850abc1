"""The models of the tests on vLLM. As a program, it adds them to the Hugging Face cache."""

from pathlib import Path

from huggingface_hub.constants import HF_HUB_CACHE

from tercet_core.models.files import fetch_model
from tercet_core.settings.process import ModelSettings

SMOL = {"name": "smol", "source": "HuggingFaceTB/SmolLM2-135M-Instruct"}
GRANITE = {"name": "granite", "source": "ibm-granite/granite-3.1-1b-a400m-instruct"}
ADAPTER = {"name": "random", "source": "example/random-lora"}
"""No hub has it. It is written into the cache as if it had been downloaded."""
_ADAPTER_COMMIT = "ad" * 20


def _write_adapter(model_folder, folder):
    import peft
    import torch
    import transformers

    torch.manual_seed(0)
    config = peft.LoraConfig(
        r=4, lora_alpha=16, target_modules=["q_proj", "k_proj", "v_proj"], init_lora_weights=False
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(model_folder)
    peft.get_peft_model(model, config).save_pretrained(folder, save_embedding_layers=False)


if __name__ == "__main__":
    smol, _ = (fetch_model(ModelSettings(**model), weights=True, progress=True) for model in (SMOL, GRANITE))
    repository = Path(HF_HUB_CACHE) / f"models--{ADAPTER['source'].replace('/', '--')}"
    if not (branch := repository / "refs/main").exists():
        _write_adapter(smol, repository / "snapshots" / _ADAPTER_COMMIT)
        branch.parent.mkdir(exist_ok=True)
        branch.write_text(_ADAPTER_COMMIT)
