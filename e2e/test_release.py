"""Things that happen to the operator itself."""

from harness.kubectl import CommandError
from harness.pool import ask
from harness.release import DEPLOYMENT
from harness.story import eventually, step


def versions(pool):
    objects = [pool.kubectl.get(pool.target), *pool.children()]
    return {(obj["kind"], obj["metadata"]["name"]): obj["metadata"]["resourceVersion"] for obj in objects}


def test_the_image_is_under_500_mb(release):
    """Measured in a pod, because engines and registries disagree on whether a size is the compressed one."""
    command = "du -sb --exclude=/proc --exclude=/sys --exclude=/dev / 2>/dev/null | cut -f1"
    assert int(release.kubectl("exec", DEPLOYMENT, "--", "sh", "-c", command)) < 500_000_000


def test_nothing_depends_on_a_running_operator(release, demo, unscheduled, other_namespace):
    doomed, elsewhere = unscheduled("doomed"), unscheduled("elsewhere", other_namespace)
    doomed.wait_reason("PodsNotReady")
    elsewhere.wait_reason("MissingClaim")
    before = versions(demo)

    with release.stopped():
        with step("with the operator stopped, a pool still answers"), demo.client() as client:
            assert ask(client).text

        with step("a pool can be deleted, and its children go"):
            doomed.delete()
            eventually(lambda: not doomed.leftovers())

        with step("so can a namespace with a pool in it"):
            other_namespace("delete", "namespace", other_namespace.namespace, "--timeout=2m")

    with step("the operator comes back, and changes nothing in the ready pool"):
        eventually(release.reconciles)
        assert versions(demo) == before

    with step("further reconciles send no write at all"):
        writes, reconciles = release.writes(), release.reconciles()
        demo.kubectl("annotate", demo.target, "example.com/note=touched")
        eventually(lambda: release.reconciles() > reconciles)
        assert release.writes() == writes


def test_an_upgrade_to_listed_namespaces_has_one_writer_and_fewer_rights(
    release, kubectl, unscheduled, other_namespace
):
    account = f"system:serviceaccount:{release.kubectl.namespace}:tercet-operator"

    def may(where, *action):
        try:
            return where("auth", "can-i", *action, "--as", account).strip() == "yes"
        except CommandError:
            return False

    def replaced():
        pods = [pod for pod in release.pods() if pod["status"]["phase"] in ("Pending", "Running")]
        assert len(pods) <= 1
        return pods and pods[0]["metadata"]["uid"] != old["metadata"]["uid"]

    try:
        with step("the release is limited to one namespace, and two operators never run at once"):
            (old,) = release.pods()
            release.install(watchNamespaces=[kubectl.namespace])
            eventually(replaced)
            release.wait_running()

        with step("it serves pools there, and follows their edits"):
            ignored, served = unscheduled("ignored", other_namespace), unscheduled("served")
            served.wait_reason("PodsNotReady")
            served.edit(decode={"replicas": 2})
            eventually(lambda: len(served.pods("decode")) == 2, 20)

        with step("elsewhere it does nothing, and may do nothing"):
            assert not ignored.children()
            assert may(kubectl, "get", "secrets")
            assert not may(other_namespace, "get", "secrets")

        with step("it was refused nothing that it asked for"):
            assert "forbidden" not in release.kubectl("logs", DEPLOYMENT).lower()
    finally:
        release.install("--wait")
