"""What several tool workers' reports add up to, for the status and for the autoscaler."""

import pytest

from support.tool_specs import PYTHON, WIKI
from tercet_core.resources.scaling import AutoscaleSpec, SloSpec
from tercet_core.resources.status import PoolStatus
from tercet_core.resources.tools import ToolsSpec
from tercet_core.settings.reports import ToolProviderState, ToolReport
from tercet_operator.autoscale.policy import ScaleTarget, ScalingState, decide
from tercet_operator.status.pod_reports import ToolReports
from tercet_operator.status.tool_sources import tool_sources
from tercet_operator.status.writer import owned_status

TOOLS = ToolsSpec.model_validate(PYTHON | {"mcpServers": [WIKI]})
UP, STARTING = ToolProviderState(state="up", tools=3), ToolProviderState(state="starting")
DOWN = ToolProviderState(state="down", reason="no Landlock")


@pytest.mark.parametrize(
    ("states", "expected"),
    [
        ([], {"state": "Unknown"}),
        ([None], {"state": "Unknown"}),
        ([STARTING], {"state": "Starting"}),
        ([STARTING, UP, None], {"state": "Up", "tools": 3}),
        ([DOWN, DOWN], {"state": "Down", "reason": "no Landlock"}),
        ([UP, DOWN], {"state": "Down", "reason": "on 1 of 2 workers: no Landlock"}),
    ],
)
def test_the_workers_states_become_one_for_each_source_of_the_spec(states, expected):
    reports = [
        ToolReport(pool="a", sandbox=it, servers={"wiki": it, "removed": DOWN} if it else {}) for it in states
    ]
    sources = tool_sources(TOOLS, reports)
    assert [it.to_dict() for it in sources] == [{"name": name} | expected for name in ("python", "wiki")]
    assert owned_status(PoolStatus(tool_sources=sources)) == PoolStatus()


def test_a_server_on_a_worker_that_cannot_keep_tenants_apart_says_so():
    python, wiki = tool_sources(
        TOOLS, [ToolReport(pool="a", sandbox=UP, servers={"wiki": UP})], isolated=False
    )
    assert (python.reason, wiki.state) == (None, "Up") and "spec.tools.image" in wiki.reason


@pytest.mark.parametrize(
    ("calls", "replicas", "complete", "expected"),
    [
        ([(4, 0)], 1, True, (1, "Steady")),
        ([(4, 1)], 1, True, (2, "QueuedCalls")),
        ([(4, 100)], 1, True, (3, "QueuedCalls")),
        ([(4, 100)], 3, True, (3, "Steady")),  # The other two are still starting.
        ([(4, 2), (1, 0)], 2, True, (2, "Steady")),
        ([(2, 0), (2, 0)], 2, True, (2, "Steady")),
        ([(1, 0), (1, 0)], 2, True, (1, "LoadFell")),
        ([(0, 0)], 2, False, (2, "SignalsMissing")),
        ([(4, 9)] * 5, 5, True, (5, "AtMaximum")),
    ],
)
def test_the_size_after_a_lasting_load(calls, replicas, complete, expected):
    reports = [ToolReport(pool="a", running=running, queued=queued, capacity=4) for running, queued in calls]
    sizes, memory = {"tools": ScaleTarget(AutoscaleSpec(max=5), replicas)}, ScalingState()
    for now in (0, 1, 301):
        decisions, memory = decide(sizes, SloSpec(), None, memory, now, ToolReports(reports, complete))
    assert decisions["tools"][:2] == expected


@pytest.mark.parametrize(("tenants", "expected"), [([0, 0, 0], 1), ([9, 0, 1], 2), ([1, 1, 1], 3)])
def test_idle_workers_that_have_tenants_state_are_kept(tenants, expected):
    reports = [ToolReport(pool="a", tenants=it) for it in tenants]
    sizes, memory = {"tools": ScaleTarget(AutoscaleSpec(max=5), 3)}, ScalingState()
    for now in (0, 1, 301):
        decisions, memory = decide(sizes, SloSpec(), None, memory, now, ToolReports(reports, True))
    assert decisions["tools"].replicas == expected
