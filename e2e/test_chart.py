"""The chart, with whichever Helm is on the PATH."""

import json
import re
import shutil
from functools import partial

import pytest
import yaml

from harness.kubectl import CommandError, run
from harness.pool import ROLES, ask
from harness.release import CHART, NAME
from harness.story import eventually, step

DIGEST = "sha256:" + "0" * 64


def template(*options):
    return run("helm", "template", NAME, CHART, "--kube-version=1.30.0", *options)


def operator_pod(*options):
    return yaml.safe_load(template(*options, "--show-only=templates/deployment.yaml"))["spec"]["template"][
        "spec"
    ]


def test_the_same_values_always_give_the_same_objects_of_built_in_kinds():
    unrepeatable = r"\{\{[^}]*\b(lookup|rand\w+|uuidv4|now|gen[A-Z]\w+|Capabilities|Release\.Revision)\b"
    files = [path for path in (CHART / "templates").rglob("*") if path.is_file()]
    assert [path.name for path in files if re.search(unrepeatable, path.read_text())] == []
    assert template() == template("--is-upgrade")
    groups = {obj["apiVersion"].rpartition("/")[0] for obj in yaml.safe_load_all(template()) if obj}
    assert groups == {"", "apps"} | {
        f"{group}.k8s.io" for group in ("rbac.authorization", "apiextensions", "admissionregistration")
    }


@pytest.mark.parametrize(
    "value", ["image.tags=1", "logLevel=loud", "watchNamespaces=team", "image.digest=abc", "replicas=0"]
)
def test_a_slip_in_the_values_is_refused(value):
    with pytest.raises(CommandError, match="schema"):
        template("--set", value)


@pytest.mark.parametrize(
    ("value", "error"),
    [
        (f"image.repository=tercet@{DIGEST}", "has a digest"),
        ("env[0].name=TERCET_LEASE", "sets TERCET_LEASE itself"),
        ("podLabels.app\\.kubernetes\\.io/name=mine", "sets app.kubernetes.io/name itself"),
    ],
)
def test_a_value_that_would_undo_another_is_refused(value, error):
    with pytest.raises(CommandError, match=error):
        template("--set", value)


@pytest.mark.parametrize(("tag", "image"), [("", f"tercet@{DIGEST}"), ("1", f"tercet:1@{DIGEST}")])
def test_a_digest_pins_the_operator_and_new_pools(tag, image):
    (container,) = operator_pod("--set", f"image.digest={DIGEST},image.tag={tag}")["containers"]
    assert container["image"] == image and {"name": "TERCET_IMAGE", "value": image} in container["env"]


def test_replicas_keep_apart_beside_an_affinity_of_ones_own():
    affinity = operator_pod("--set", "affinity.nodeAffinity.a=b")["affinity"]
    terms = affinity["podAntiAffinity"]["preferredDuringSchedulingIgnoredDuringExecution"]
    assert affinity["nodeAffinity"] == {"a": "b"}
    assert terms[0]["podAffinityTerm"]["topologyKey"] == "kubernetes.io/hostname"


def test_a_repository_with_a_tag_is_refused_but_one_with_a_port_is_not():
    with pytest.raises(CommandError, match="has a tag"):
        template("--set", "image.repository=example.com/tercet:0.1.0")
    assert '"example.com:5000/tercet:1"' in template(
        "--set", "image.repository=example.com:5000/tercet,image.tag=1"
    )


def other_values(schema, path=()):
    """For each of the chart's values, its name and one that it may take other than the default."""
    for name, field in schema["properties"].items():
        if "properties" in field:
            yield from other_values(field, (*path, name))
        else:
            item = {"name": "a"} if name in ("imagePullSecrets", "env") else "a"
            by_type = {"boolean": False, "integer": 2, "array": [item], "object": {"a": "b"}}
            by_type["string"] = DIGEST if name == "digest" else "1s"
            yield ".".join((*path, name)), field.get("enum", [by_type.get(str(field.get("type")), "1s")])[0]


def test_every_value_changes_what_is_installed():
    values = dict(other_values(json.loads((CHART / "values.schema.json").read_text())))
    del values["global"]  # Helm passes it to a chart that is part of another.
    everything = [f"--set-json={name}=true" for name in values if name.endswith(".enabled")]
    before = template(*everything)
    changes = [f"--set-json={name}={json.dumps(value)}" for name, value in values.items()]
    assert [change for change in changes if template(*everything, change) == before] == []


def test_no_role_has_a_wildcard_and_listed_namespaces_leave_the_cluster_one_rule():
    text = template("--namespace=system", "--set", "watchNamespaces={a,b}")
    objects = [obj for obj in yaml.safe_load_all(text) if obj]
    bound = {obj["roleRef"]["name"] for obj in objects if "roleRef" in obj}
    ours = [obj for obj in objects if "rules" in obj and obj["metadata"]["name"] in bound]
    roles = {obj["metadata"].get("namespace"): obj["rules"] for obj in ours}
    assert len(ours) == 4 and roles.keys() == {None, "a", "b", "system"}
    assert [rule["resourceNames"] for rule in roles["system"]] == [["tercet-operator"]]
    assert [rule["resources"] for rule in roles[None]] == [["acceleratorclasses"]]
    assert not re.search(r'"(\*|escalate|bind|impersonate)"', json.dumps([it.get("rules") for it in objects]))


def test_the_built_in_roles_cover_pools_but_write_no_status_and_no_class(other_namespace):
    here = other_namespace

    def may(user, *action):
        try:
            return here("auth", "can-i", *action, "--as", user).strip() == "yes"
        except CommandError:
            return False

    for role in ("view", "edit", "admin"):
        here("create", "rolebinding", role, f"--clusterrole={role}", f"--user={role}")
        eventually(partial(may, role, "list", "inferencepools.tercet.dev"), 20)
        assert may(role, "create", "inferencepools.tercet.dev") == (role != "view")
        assert not may(role, "patch", "inferencepools.tercet.dev", "--subresource=status")
        rules = here.get(f"clusterrole/{role}")["rules"]
        classes = [rule["verbs"] for rule in rules if "acceleratorclasses" in rule["resources"]]
        assert classes == [["get", "list", "watch"]]


def test_pools_outlive_an_uninstall_and_an_upgrade_brings_new_fields(release, demo, tmp_path):
    def identities():
        return demo.kubectl.get(demo.target)["metadata"]["uid"], [demo.pods(role).keys() for role in ROLES]

    def knows_new_field():
        patch = json.dumps({"spec": {"decode": {"surge": True}}})
        options = ("--type=merge", "--dry-run=server", "-o", "jsonpath={.spec.decode.surge}")
        return demo.kubectl("patch", demo.target, "--patch", patch, *options) == "true"

    older = shutil.copytree(CHART, tmp_path / "older")
    crd = older / "templates/crds/inferencepools.tercet.dev.yaml"
    crd.write_text(crd.read_text().replace(" surge:\n", " retired:\n"))
    demo.wait_ready()
    before = identities()

    try:
        with step("the release is uninstalled, and the pool still answers"), demo.client() as client:
            release.uninstall()
            eventually(lambda: not release.pods())
            assert ask(client).text

        with step("an older chart is installed over the CRDs that were kept, and lacks a field"):
            release.install(chart=older)
            eventually(lambda: not knows_new_field(), 20)

        with step("the manifest in its notes is one that the API server takes"):
            notes = run("helm", "--namespace", release.kubectl.namespace, "get", "notes", NAME)
            manifest = re.search(r"<<EOF\n(.*)\nEOF", notes, re.DOTALL)[1]
            assert "created" in release.kubectl("create", "--dry-run=server", "-f", "-", stdin=manifest)
    finally:
        release.install("--wait")

    with step("the upgrade has brought the field, and the pool has kept its pods"):
        eventually(knows_new_field, 20)
        eventually(release.reconciles)
        assert identities() == before
