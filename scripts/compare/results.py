"""Saves each row in a file of its own, so that partial or interrupted runs still make one table."""

import json
import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from compare import ROWS
from compare.measurement import Measurement, Target

_VERDICTS = {True: "met", False: "MISSED", None: ""}
_COLUMNS = ("Model", "Work", "Unit", "Tercet", "Peer", "Ratio", "Target", "Verdict", "Peer and its settings")


@dataclass
class RowResult:
    """The measurements of one row for one model, as they are saved."""

    model: str
    row: str
    conditions: Mapping[str, Any]
    """When, on what machine and with which versions."""
    seconds: float = 0.0
    findings: list[Measurement] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    error: str | None = None

    def to_json(self) -> dict[str, Any]:
        return asdict(self) | {"findings": [asdict(it) | {"met": it.met} for it in self.findings]}


def save(record: RowResult, out: Path) -> None:
    """Replaces an earlier record of the same row and model."""
    _write(out / "rows" / f"{record.model}.{record.row}.json", json.dumps(record.to_json(), indent=1))


def load(out: Path) -> list[RowResult]:
    records = [_record(json.loads(path.read_text())) for path in out.glob("rows/*.json")]
    order = {row: place for place, row in enumerate(ROWS)}
    return sorted(records, key=lambda it: (it.model, order.get(it.row, len(order))))


def merge(out: Path) -> str:
    """Writes results.json and results.md from every row in the folder, and returns the table."""
    records = load(out)
    _write(out / "results.json", json.dumps([record.to_json() for record in records], indent=1))
    _write(out / "results.md", text := table(records))
    return text


def table(records: list[RowResult]) -> str:
    """Markdown that also reads well in a terminal."""
    rows = [_COLUMNS, *(cells(record.model, it) for record in records for it in record.findings)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, tuple("-" * width for width in widths))
    lines = ["| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in rows]
    skipped: dict[str, dict[str, None]] = {}
    for record in records:
        for reason in record.skipped:
            skipped.setdefault(reason, {})[record.row] = None
    notes = [f"- Skipped in {', '.join(names)}: {reason}" for reason, names in skipped.items()]
    notes += [f"- FAILED: {it.row} with {it.model}: {it.error}" for it in records if it.error]
    if quick := dict.fromkeys(it.row for it in records if it.conditions.get("quick")):
        notes.append(f"- Run with --quick, so not to be quoted: {', '.join(quick)}")
    return "\n".join([*lines, *([""] if notes else []), *notes])


def cells(model: str, it: Measurement) -> tuple[str, ...]:
    figures = (_figure(it.value), _figure(it.peer_value), "" if it.ratio is None else f"{it.ratio:.2f}")
    return (model, it.work, it.unit, *figures, str(it.target or ""), _VERDICTS[it.met], it.peer or "")


def _figure(value: float | None) -> str:
    if value is None:
        return ""
    return f"{value:,.0f}" if math.isfinite(value) and abs(value) >= 100 else f"{value:.3g}"


def _record(data: dict[str, Any]) -> RowResult:
    for measurement in data["findings"]:
        del measurement["met"]
        measurement["target"] = measurement["target"] and Target(**measurement["target"])
    data["findings"] = [Measurement(**measurement) for measurement in data["findings"]]
    return RowResult(**data)


def _write(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(".partial")
    partial.write_text(text + "\n")
    partial.replace(path)
