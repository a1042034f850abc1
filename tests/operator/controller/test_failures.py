"""Which errors of a reconcile reach the pool's status, and which are only retried."""

import pytest

from tercet_core.errors import FieldError
from tercet_core.manifest import parse_pool
from tercet_core.resources.accelerator import builtin_accelerators
from tercet_operator.controller.failures import check_accelerators, failure_condition
from tercet_operator.controller.owned import NameConflictError
from tercet_operator.kube.client import KubeApiError
from tercet_operator.status.ready import Reason


@pytest.mark.parametrize(
    ("error", "while_starting", "while_ready"),
    [
        (FieldError(("spec", "env"), "is wrong"), Reason.INVALID_SPEC, Reason.INVALID_SPEC),
        (NameConflictError("taken"), Reason.NAME_CONFLICT, Reason.NAME_CONFLICT),
        (KubeApiError(422, "invalid"), Reason.APPLY_FAILED, Reason.APPLY_FAILED),
        (KubeApiError(503, "down"), Reason.APPLY_FAILED, None),
        (KubeApiError(409, "outdated"), None, None),
        (KeyError("a bug"), None, None),
    ],
)
def test_an_outage_or_a_lost_race_leaves_a_ready_pool_ready(error, while_starting, while_ready):
    found = [failure_condition(error, was_ready=was_ready) for was_ready in (False, True)]
    assert [it and it.reason for it in found] == [while_starting, while_ready]


@pytest.mark.parametrize(
    ("spec", "reason"),
    [
        ({"decode": {"accelerator": "absent"}}, Reason.UNKNOWN_ACCELERATOR),
        ({"tools": {"builtin": ["python"], "accelerator": "absent"}}, Reason.UNKNOWN_ACCELERATOR),
        ({"decode": {"accelerator": "sambanova-sn50"}}, Reason.VENDOR_IMAGE_NEEDED),
    ],
)
def test_an_unusable_class_has_a_reason_of_its_own(spec, reason):
    pool = parse_pool(
        {"metadata": {"name": "demo"}, "spec": {"models": [{"name": "m", "source": "o/m"}], **spec}}
    )
    with pytest.raises(Exception, match="accelerator") as raised:
        check_accelerators(pool, builtin_accelerators())
    assert failure_condition(raised.value, was_ready=True).reason == reason
