"""Whether a checkpoint is for generating text or for embedding it."""

from pathlib import Path

from tercet_core.models.config import read_json
from tercet_core.settings.process import Task

NEEDS_VLLM = "it is an embedding model, and task: embed needs engine: vllm"
_GENERATING = ("ChatModel", "LMHeadModel", "ChatGLMModel")
_PARTS = ("text_config", "llm_config", "language_config", "thinker_config", "audio_config", "vision_config")


def checkpoint_task(folder: Path) -> Task:
    """sentence-transformers' checkpoints have `modules.json`, even where their class could generate."""
    return "embed" if (folder / "modules.json").is_file() or _has_no_head(folder) else "generate"


def _has_no_head(folder: Path) -> bool:
    """Such a class is named like `BertModel`. So are some that generate, mostly with several parts."""
    config = read_json(folder / "config.json")
    match config.get("architectures"):
        case [str(name), *_] if name.endswith("Model") and not name.endswith(_GENERATING):
            return not any(config.get(part) for part in _PARTS)
    return False
