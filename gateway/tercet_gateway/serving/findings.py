"""What was found in a model's files, for the pool's status, `tercet validate --models` and `tercet up`."""

from tercet_core.models.support import engine_support
from tercet_core.settings.process import ModelSettings
from tercet_core.settings.reports import NO_CHAT, ModelFindings
from tercet_gateway.text.formats import FormatSummary
from tercet_gateway.text.model import ModelText

_NO_TEMPLATE = FormatSummary(NO_CHAT, "none", "it has no chat template, so chat needs the field chatTemplate")
_EMBEDS = FormatSummary(NO_CHAT, "none", "")


def model_findings(model: ModelSettings, text: ModelText, context: int | None = None) -> ModelFindings:
    """`context` is the one that workers serve, if any do."""
    task = model.task or text.task
    formats = _EMBEDS if task == "embed" else text.format.summary if text.renderer else _NO_TEMPLATE
    return ModelFindings(
        source=model.source,
        task=task,
        call_format=formats.calls,
        reasoning=formats.reasoning,
        format_problem=formats.problem,
        context=context or model.max_context or text.max_context,
        engines=engine_support(text.config, model.max_context, task),
    )
