"""Adds what the gateways found in each model's files to the pool's model records. No I/O."""

from collections.abc import Sequence

from tercet_core.resources.status import EngineStatus, ModelStatus
from tercet_core.settings.reports import ModelFindings
from tercet_operator.status.gateways import GatewayPod

_FIELDS = ("call_format", "reasoning", "format_problem", "context", "engines")


def with_findings(
    records: Sequence[ModelStatus], previous: Sequence[ModelStatus], gateways: Sequence[GatewayPod]
) -> list[ModelStatus]:
    """A model that no gateway reports on keeps the findings that it had in the `previous` records."""
    reports = [it.report for it in gateways if it.serving and it.report]
    found = {(name, it.source): _fields(it) for report in reports for name, it in report.models.items()}
    known = {_identity(it): {field: getattr(it, field) for field in _FIELDS} for it in previous}
    updated = []
    for record in records:
        # The first record with a name is the spec's. Any other is from an earlier spec.
        fields = found.pop((record.name, record.source), None) or known.get(_identity(record))
        updated.append(record.model_copy(update=fields or dict.fromkeys(_FIELDS)))
    return updated


def _identity(record: ModelStatus) -> tuple[str, str, str | None]:
    return record.name, record.source, record.revision


def _fields(found: ModelFindings) -> dict[str, object]:
    engines = [
        EngineStatus(engine=it.engine, backend=it.backend, runs=it.runs, reason=it.reason or None)
        for it in found.engines
    ]
    return {field: getattr(found, field) or None for field in _FIELDS} | {"engines": engines}
