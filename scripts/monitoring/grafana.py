"""Types that describe a dashboard, and their translation to Grafana's JSON model."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from string import ascii_uppercase
from typing import Any, Literal

Json = dict[str, Any]

_DATASOURCE = {"type": "prometheus", "uid": "${datasource}"}
_GRID_WIDTH = 24
_LEGEND = {"showLegend": True, "displayMode": "list", "placement": "bottom", "calcs": []}


@dataclass(frozen=True)
class Panel:
    """One chart or number on a dashboard."""

    title: str
    description: str
    unit: str
    queries: Mapping[str, str]
    """PromQL by legend. A legend that starts with "SLO" or ends with "wanted" is drawn dashed."""
    kind: Literal["timeseries", "stat", "xychart"] = "timeseries"
    """An `xychart` plots its second query against its first."""


@dataclass(frozen=True)
class PanelRow:
    """A titled group of panels."""

    title: str
    panels: Sequence[Panel]
    columns: int = 3


@dataclass(frozen=True)
class Dashboard:
    """A Grafana dashboard."""

    uid: str
    title: str
    variables: Mapping[str, str]
    """By label, the series whose values for it are offered."""
    rows: Sequence[PanelRow]


def to_json(dashboard: Dashboard) -> Json:
    source = {"name": "datasource", "label": "Data source", "type": "datasource", "query": "prometheus"}
    return {
        "uid": dashboard.uid,
        "title": dashboard.title,
        "tags": ["tercet"],
        "schemaVersion": 39,
        "editable": True,
        "graphTooltip": 1,
        "refresh": "30s",
        "time": {"from": "now-30m", "to": "now"},
        "links": [{"title": "Tercet", "type": "dashboards", "tags": ["tercet"]}],
        "templating": {"list": [source, *itertools.starmap(_variable, dashboard.variables.items())]},
        "panels": [{"id": number, **panel} for number, panel in enumerate(_lay_out(dashboard.rows), 1)],
    }


def _variable(label: str, series: str) -> Json:
    return {
        "name": label,
        "label": label.capitalize(),
        "type": "query",
        "datasource": _DATASOURCE,
        "query": f"label_values({series}, {label})",
        "refresh": 2,  # When the time range changes.
        "sort": 1,
    }


def _lay_out(rows: Sequence[PanelRow]) -> Iterator[Json]:
    top = 0
    for row in rows:
        place = {"x": 0, "y": top, "w": _GRID_WIDTH, "h": 1}
        yield {"type": "row", "title": row.title, "collapsed": False, "panels": [], "gridPos": place}
        top += 1
        for start in range(0, len(row.panels), row.columns):
            line = row.panels[start : start + row.columns]
            width = _GRID_WIDTH // len(line)
            height = 4 if all(panel.kind == "stat" for panel in line) else 8
            for index, panel in enumerate(line):
                yield _panel(panel) | {"gridPos": {"x": index * width, "y": top, "w": width, "h": height}}
            top += height


def _panel(panel: Panel) -> Json:
    instant = panel.kind == "stat"
    targets = [
        {"refId": letter, "expr": query, "legendFormat": legend, "instant": instant, "range": not instant}
        for letter, (legend, query) in zip(ascii_uppercase, panel.queries.items(), strict=False)
    ]
    drawing = {"timeseries": _timeseries, "stat": _stat, "xychart": _xychart}[panel.kind](panel)
    drawing["fieldConfig"]["defaults"] |= {"unit": panel.unit, "min": 0}
    common = {"type": panel.kind, "title": panel.title, "description": panel.description}
    return common | {"datasource": _DATASOURCE, "targets": targets} | drawing


def _timeseries(_: Panel) -> Json:
    dashed = {
        "matcher": {"id": "byRegexp", "options": "/^(SLO.*|.*wanted)$/"},
        "properties": [{"id": "custom.lineStyle", "value": {"fill": "dash", "dash": [10, 10]}}],
    }
    return {
        "fieldConfig": {"defaults": {"color": {"mode": "palette-classic"}}, "overrides": [dashed]},
        "options": {"legend": _LEGEND, "tooltip": {"mode": "multi", "sort": "desc"}},
    }


def _stat(_: Panel) -> Json:
    return {
        "fieldConfig": {"defaults": {}, "overrides": []},
        "options": {"colorMode": "none", "graphMode": "none", "reduceOptions": {"calcs": ["lastNotNull"]}},
    }


def _xychart(panel: Panel) -> Json:
    x, y = ({"matcher": {"id": "byName", "options": legend}} for legend in panel.queries)
    return {
        # Without a version, Grafana takes the options for those of the chart's beta, and rewrites them.
        "pluginVersion": "11.3.0",
        "transformations": [{"id": "joinByField", "options": {"byField": "Time", "mode": "outer"}}],
        "fieldConfig": {"defaults": {"custom": {"show": "points"}}, "overrides": []},
        "options": {
            "mapping": "manual",
            "series": [{"frame": {"matcher": {"id": "byIndex", "options": 0}}, "x": x, "y": y}],
            "legend": _LEGEND,
            "tooltip": {"mode": "single", "sort": "none"},
        },
    }
