"""Worker groups, and the table that gives each its driver."""

from typing import get_args

import pytest

from tercet_core.engines.group import with_group_specs, worker_groups
from tercet_core.engines.registry import DRIVERS, drivers_for, enabled_drivers
from tercet_core.errors import FieldError
from tercet_core.manifest import parse_pool
from tercet_core.resources.accelerator import EngineImages, builtin_accelerators
from tercet_core.settings.process import EngineName


def pool(**spec):
    return parse_pool(
        {"metadata": {"name": "p"}, "spec": {"models": [{"name": "m", "source": "a/b"}], **spec}}
    )


def test_each_engine_that_a_manifest_can_name_has_a_driver_an_image_field_and_its_own_port_name():
    assert set(get_args(EngineName)) == set(DRIVERS) == set(EngineImages.model_fields)
    assert len({driver.port_name for driver in DRIVERS.values()}) == len(DRIVERS)


@pytest.mark.parametrize(
    ("prefill", "enabled", "fewest"),
    [
        ({}, True, 1),
        ({"replicas": 3}, True, 3),
        ({"replicas": 0}, False, 0),
        ({"autoscale": {"min": 0, "max": 2}}, True, 0),
    ],
)
def test_a_role_is_one_group_even_when_it_is_turned_off(prefill, enabled, fewest):
    given = pool(prefill=prefill)
    first, second = worker_groups(given.spec)
    assert (first.name, first.enabled, first.min_replicas, second.name) == (
        "prefill",
        enabled,
        fewest,
        "decode",
    )
    assert len(enabled_drivers(given, builtin_accelerators())) == 1 + enabled


def test_replacing_one_groups_spec_leaves_the_other():
    given = pool(prefill={"threads": 1}, decode={"threads": 2})
    spec = given.spec.decode.model_copy(update={"threads": 3})
    changed = with_group_specs(given, {"decode": spec})
    assert [group.spec.threads for group in worker_groups(changed.spec)] == [1, 3]


def test_an_error_has_its_field_and_its_message_as_data():
    with pytest.raises(
        FieldError, match=r"^spec\.decode\.accelerator: there is no .*'tpu'; define it"
    ) as caught:
        drivers_for(pool(decode={"accelerator": "tpu"}), builtin_accelerators())
    assert caught.value.path == ("spec", "decode", "accelerator")
    assert caught.value.message == "there is no AcceleratorClass 'tpu'"
