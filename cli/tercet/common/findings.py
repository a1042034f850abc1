"""Puts into words what was found in a model's files."""

from tercet_core.settings.reports import EngineSupport, ModelFindings


def summary(found: ModelFindings) -> str:
    if found.task == "embed":
        return f"embeddings, context {found.context:,}"
    line = f"call format {found.call_format}, reasoning {found.reasoning}, context {found.context:,}"
    return f"{line} ({found.format_problem})" if found.format_problem else line


def engine_name(support: EngineSupport) -> str:
    return f"{support.engine} ({support.backend})" if support.backend else support.engine
