"""One release and one serving pool for the whole run, because starting pods is what takes time.

A story that changes either must leave it serving. Stories that need no running pod use `unscheduled` pools.
"""

import os
import secrets
from contextlib import contextmanager

import pytest

from harness.kubectl import CommandError, Kubectl, model_claim, restricted_namespace
from harness.pool import DEMO, ROLES, Pool
from harness.release import Release
from harness.tiny import namespace_with_model

PREFIX = f"tercet-e2e-{secrets.token_hex(2)}"
NAMESPACES = [f"{PREFIX}-system", PREFIX]
"""Those to describe when a test fails."""


def pytest_addoption(parser):
    parser.addoption("--image", help="The image under test, as REPOSITORY:TAG. Nodes must be able to get it.")
    parser.addoption("--released-image", help="The image of the commit in e2e/released, to upgrade from.")
    parser.addoption("--vllm-image", help="An image of vLLM for the CPU, with NIXL. Needs --model-cache.")
    parser.addoption("--model-cache", help="A folder on the node that e2e/fetch-model has filled.")
    parser.addoption("--direct", action="store_true", help="Reach Services by name, with no port-forward.")


def pytest_sessionstart(session):
    if ":" not in (session.config.getoption("image") or ""):
        raise pytest.UsageError("give the image under test: --image REPOSITORY:TAG")
    if session.config.getoption("vllm_image") and not session.config.getoption("model_cache"):
        raise pytest.UsageError("--vllm-image needs --model-cache, filled by e2e/fetch-model --vllm")
    if not os.environ.get("KUBECONFIG"):
        raise pytest.UsageError("set KUBECONFIG to a cluster that is only for tests")


def pytest_collection_modifyitems(items):
    """An earlier release can be installed only while the cluster has no other."""
    items.sort(key=lambda item: "earlier_release" not in item.fixturenames)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.failed:
        for namespace in NAMESPACES:
            try:
                report.sections.append((namespace, Kubectl(namespace).describe()))
            except CommandError as error:
                report.sections.append((namespace, str(error)))
    return report


def _refuse_cluster_with(crd):
    if Kubectl("default").get(f"crd/{crd}"):
        pytest.exit(
            f"this cluster has the CRD {crd}, which the suite would remove; use another", returncode=2
        )


@pytest.fixture(scope="session")
def gateway_api():
    """The apiVersion of another project's InferencePool, which is there before the operator starts."""
    kubectl, group = Kubectl("default"), "inference.networking.k8s.io"
    name = f"inferencepools.{group}"
    _refuse_cluster_with(name)
    version = {
        "name": "v1",
        "served": True,
        "storage": True,
        "schema": {"openAPIV3Schema": {"type": "object"}},
    }
    names = {"kind": "InferencePool", "plural": "inferencepools"}
    kubectl.apply(
        {
            "apiVersion": "apiextensions.k8s.io/v1",
            "kind": "CustomResourceDefinition",
            "metadata": {
                "name": name,
                "annotations": {"api-approved.kubernetes.io": "unapproved, a stand-in"},
            },
            "spec": {"group": group, "scope": "Namespaced", "names": names, "versions": [version]},
        }
    )
    yield f"{group}/v1"
    kubectl("delete", "crd", name)


@contextmanager
def _removed_afterwards(namespace, image):
    _refuse_cluster_with("inferencepools.tercet.dev")
    with restricted_namespace(namespace) as kubectl:
        release = Release(kubectl, image)
        yield release
        release.uninstall()
        crds = ("inferencepools.tercet.dev", "acceleratorclasses.tercet.dev")
        kubectl("delete", "crd", *crds, "--ignore-not-found")


@pytest.fixture
def earlier_release(pytestconfig):
    """It is yet to be installed. Its namespace has the claim `models`, so pools can be there too."""
    if not (image := pytestconfig.getoption("released_image")):
        pytest.skip("give --released-image")
    with (
        _removed_afterwards(f"{PREFIX}-earlier", image) as release,
        model_claim(release.kubectl, pytestconfig.getoption("model_cache")),
    ):
        NAMESPACES.append(release.kubectl.namespace)
        yield release
        NAMESPACES.remove(release.kubectl.namespace)


@pytest.fixture(scope="session")
def vllm_image(pytestconfig):
    return pytestconfig.getoption("vllm_image") or pytest.skip("give --vllm-image")


@pytest.fixture(scope="session")
def system(pytestconfig):
    """Apart from `release`, so that the pods of a failed install are still there to be described."""
    with _removed_afterwards(f"{PREFIX}-system", pytestconfig.getoption("image")) as release:
        yield release


@pytest.fixture(scope="session")
def release(system, gateway_api):
    system.install("--wait", "--timeout=90s")
    return system


@pytest.fixture(scope="session")
def kubectl(release, pytestconfig):
    """In the namespace for pools, which has the claim `models`."""
    with restricted_namespace(PREFIX) as kubectl, model_claim(kubectl, pytestconfig.getoption("model_cache")):
        yield kubectl


@pytest.fixture(scope="session")
def demo(kubectl, pytestconfig):
    pool = Pool(kubectl, "demo", pytestconfig.getoption("direct"))
    kubectl("apply", "-f", DEMO)
    pool.wait_ready()
    return pool


@pytest.fixture(scope="module")
def here(release, tmp_path_factory):
    """In a namespace of the module's own, which has the tiny model."""
    with namespace_with_model(f"{PREFIX}-{secrets.token_hex(2)}", tmp_path_factory.mktemp("tiny")) as kubectl:
        NAMESPACES.append(kubectl.namespace)
        yield kubectl
        NAMESPACES.remove(kubectl.namespace)


@pytest.fixture
def other_namespace(release):
    with restricted_namespace(f"{PREFIX}-{secrets.token_hex(2)}") as kubectl:
        yield kubectl


@pytest.fixture
def unscheduled(kubectl):
    """Makes pools whose pods are admitted but never scheduled, so that they cost nothing."""
    pools = []

    def make(name, where=kubectl, **spec):
        template = {"spec": {"schedulingGates": [{"name": "tercet.dev/unscheduled"}]}}
        pools.append(pool := Pool(where, name))
        pool.apply(**spec | {role: {"podTemplate": template} | spec.get(role, {}) for role in ROLES})
        return pool

    yield make
    for pool in pools:
        pool.delete()
