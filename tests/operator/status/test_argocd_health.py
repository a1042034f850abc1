"""The health check for Argo CD, run by Lua 5.1 with as few libraries as Argo CD gives it."""

from pathlib import Path

import pytest
import yaml
from lupa.lua51 import LuaRuntime

from tercet_core.resources.base import GROUP
from tercet_core.resources.pool import POOL_KIND
from tercet_core.resources.status import PoolStatus
from tercet_operator.status.ready import ReadyCondition, Reason
from tercet_operator.status.writer import next_status

SETTINGS = yaml.safe_load((Path(__file__).parents[3] / "deploy/argocd/health.yaml").read_bytes())
SCRIPT = SETTINGS["data"][f"resource.customizations.health.{GROUP}_{POOL_KIND}"]
PASSING = {"FetchingModels", "PodsNotReady", "RollingOut", "Degraded"}


def health(generation, **pool):
    lua = LuaRuntime()
    lua.execute("string, math, io = nil")
    lua.globals().obj = lua.table_from({"metadata": {"generation": generation}, **pool}, recursive=True)
    return dict(lua.execute(SCRIPT))


def status(condition):
    return next_status(PoolStatus(), 1, condition, {}, "http://demo", "2030-01-01T00:00:00Z").to_dict()


@pytest.mark.parametrize("reason", Reason)
def test_every_reason_that_the_operator_gives_has_its_health(reason):
    condition = ReadyCondition(reason, "why")
    expected = "Progressing" if reason in PASSING else "Healthy" if condition.ready else "Degraded"
    assert health(1, status=status(condition)) == {"status": expected, "message": f"{reason}: why"}


def test_a_spec_that_the_operator_has_not_judged_is_progressing():
    for pool in ({}, {"status": {}}, {"status": status(ReadyCondition(Reason.SERVING, ""))}):
        assert health(2, **pool)["status"] == "Progressing"
