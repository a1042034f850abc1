"""What a user's arguments make vLLM read, beyond a model's usual files."""

from typing import Any

from tercet_core.engines.driver import ServerInputs
from tercet_core.models.server_files import CODE_FILES, MISTRAL_FILES
from tercet_core.settings.sources import is_path

_FORMATS = ("--load-format", "--config-format", "--tokenizer-mode")
_OTHER_MODELS = ("--spec-model", "--tokenizer", "--hf-config-path")


def server_inputs(options: dict[str, Any]) -> ServerInputs:
    files: list[str] = []
    if runs_code := any(name.startswith("--trust") and value for name, value in options.items()):
        files += CODE_FILES
    if any(options.get(name) == "mistral" for name in _FORMATS):
        files += MISTRAL_FILES
    speculation = options.get("--speculative-config")
    named = [*map(options.get, _OTHER_MODELS), isinstance(speculation, dict) and speculation.get("model")]
    from_hub = any(isinstance(it, str) and "/" in it and not is_path(it) for it in named)
    return ServerInputs(tuple(files), needs_hub=from_hub, runs_code=runs_code)
