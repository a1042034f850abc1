"""The built-in classes, and the images that they need."""

import pytest

from tercet_core.engines.images import image_notes, require_vendor_images
from tercet_core.errors import ManifestError
from tercet_core.manifest import parse_accelerator, parse_pool
from tercet_core.resources.accelerator import builtin_accelerators
from tercet_core.resources.quantity import to_bytes

CLASSES = builtin_accelerators()
RDU = {"accelerator": "sambanova-sn40l"}


def pool(**spec):
    return parse_pool(
        {"metadata": {"name": "p"}, "spec": {"models": [{"name": "m", "source": "a/b"}], **spec}}
    )


def accelerator(**spec):
    return parse_accelerator({"metadata": {"name": "own"}, "spec": spec})


def with_container(**container):
    return RDU | {"podTemplate": {"spec": {"containers": [container]}}}


@pytest.mark.parametrize("name", sorted(CLASSES.keys() - {"cpu", "cpu-torch"}))
def test_each_figure_has_a_source_and_each_source_a_figure(name):
    can = CLASSES[name].spec.capabilities
    figures = dict(can.figures())
    assert figures
    assert all(can.source_of(figure) for figure in figures)
    for named in (named for source in can.sources for named in source.figures):
        assert any(f"{figure}.".startswith(f"{named}.") for figure in figures)
    sizes = [to_bytes(tier.size) for tier in can.memory if tier.size]
    assert sizes == sorted(sizes)


def test_the_most_exact_source_is_a_figures_own():
    can = CLASSES["sambanova-sn40l"].spec.capabilities
    assert can.source_of("memory.ddr.size").basis == "derived"
    assert can.source_of("memory.ddr.gigabytesPerSecond").basis == "maker"
    assert can.source_of("watts") is None


@pytest.mark.parametrize("watts", [0, -1, float("nan"), float("inf"), "700 W", True])
def test_a_figure_is_a_positive_number(watts):
    with pytest.raises(ManifestError, match=r"spec\.capabilities\.watts"):
        accelerator(capabilities={"watts": watts})


@pytest.mark.parametrize(
    "spec",
    [
        {"decode": RDU},
        {"decode": {"accelerator": "sambanova-sn50"}},
        {"decode": RDU, "engine": "vllm"},
        {"decode": RDU, "engine": "vllm", "vllm": {"image": "for-prefill:1"}},
        {"decode": RDU, "image": "tercet:2", "prefill": {"image": "vendor:1"}},
        {"decode": with_container(name="sidecar", image="other:1")},
    ],
)
def test_an_rdu_needs_its_vendors_image(spec):
    with pytest.raises(ManifestError, match=r"needs its vendor's image.*set spec\.decode\.image"):
        require_vendor_images(pool(**spec), CLASSES)


@pytest.mark.parametrize(
    "spec",
    [
        {"decode": RDU | {"image": "vendor:1"}},
        {"decode": with_container(name="decode", image="vendor:1")},
        {"decode": {"accelerator": "own"}},
        {"prefill": RDU, "decode": RDU, "engine": "vllm", "vllm": {"image": "vendor:1"}},
        {"prefill": RDU | {"replicas": 0}},
    ],
)
def test_the_image_may_be_named_anywhere_and_a_role_with_no_pods_needs_none(spec):
    own = accelerator(scheduling={"needsVendorImage": True, "images": {"tercet": "vendor:1"}})
    assert require_vendor_images(pool(**spec), {**CLASSES, "own": own}) is None


@pytest.mark.parametrize("name", ["cpu-torch", "nvidia-h100", "nvidia-h200", "nvidia-b200"])
def test_pytorch_is_advised_only_where_no_image_was_chosen(name):
    role = {"accelerator": name}
    (note,) = image_notes(pool(prefill=role), CLASSES)
    assert "--target cuda" in note
    assert "spec.prefill.image" in note
    for spec in ({"image": "cuda:1"}, {"prefill": role | {"image": "cuda:1"}}, {"engine": "vllm"}):
        assert list(image_notes(pool(**{"prefill": role} | spec), CLASSES)) == []
