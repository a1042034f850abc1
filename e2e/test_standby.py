"""A second operator takes over when the first one fails or stops."""

from harness.story import eventually, step

# The operator is the child of process 1. Frozen, it looks like a lost node. Killed, it would be restarted.
SIGNAL = "import os, signal; os.kill(int(open('/proc/1/task/1/children').read()), signal.{})"


def test_a_standby_takes_over_from_a_leader_that_fails_or_stops(release, unscheduled):
    system = release.kubectl

    def names():
        return {pod["metadata"]["name"] for pod in release.pods()}

    def follows_an_edit(replicas):
        pool.edit(decode={"replicas": replicas})
        eventually(lambda: pool.deployment("decode")["spec"]["replicas"] == replicas)

    def restarts(name):
        return system.get(f"pod/{name}")["status"]["containerStatuses"][0]["restartCount"]

    try:
        with step("with two replicas, both are ready, and one reconciles"):
            release.install("--wait", replicas=2)
            pool = unscheduled("followed")
            pool.wait_reason("PodsNotReady")
            first = release.leader()
            (second,) = names() - {first}
            assert [system.metric(it, "tercet_operator_leader") for it in (first, second)] == [1, 0]
            assert system.metric(second, "tercet_operator_api_requests_total") == 0
            assert system.get("pdb/tercet-operator")

        with step("the leader freezes, and the standby applies an edit"):
            system("exec", first, "--", "python", "-c", SIGNAL.format("SIGSTOP"))
            follows_an_edit(2)
            assert release.leader() == second

        with step("the old leader wakes, finds the Lease taken, and is restarted"):
            system("exec", first, "--", "python", "-c", SIGNAL.format("SIGCONT"))
            eventually(lambda: restarts(first))
            assert f"{second} has taken" in system("logs", first, "--previous")

        with step("the leader is deleted, and gives the Lease up"):
            system("delete", "pod", second)
            assert release.leader() != second
            follows_an_edit(3)
    finally:
        release.install("--wait")
        eventually(lambda: names() == {release.leader()})
