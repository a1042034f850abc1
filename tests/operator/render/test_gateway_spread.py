"""Gateways prefer different nodes and zones. e2e/test_scheduling.py shows what a scheduler makes of that."""

from support.rendering import OLDER, pods


def test_spreading_is_only_a_preference_and_leaves_room_for_a_users_affinity():
    nodes = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": []}}
    pod = pods(podTemplate={"spec": {"affinity": {"nodeAffinity": nodes}}})["gateway"]
    assert [it["whenUnsatisfiable"] for it in pod["topologySpreadConstraints"]] == ["ScheduleAnyway"]
    assert list(pod["affinity"]["podAntiAffinity"]) == ["preferredDuringSchedulingIgnoredDuringExecution"]
    assert pod["affinity"]["nodeAffinity"] == nodes


def test_an_earlier_releases_gateways_stay_as_they_are():
    assert pods(status=OLDER)["gateway"].keys().isdisjoint({"affinity", "topologySpreadConstraints"})
