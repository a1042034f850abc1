"""The errors that stop a reconcile, and the `Ready` condition that reports each one."""

import logging
from http import HTTPStatus

from tercet_core.engines.images import require_vendor_images
from tercet_core.errors import ManifestError
from tercet_core.manifest import parse_accelerator
from tercet_core.resources.accelerator import Accelerators, builtin_accelerators
from tercet_core.resources.pool import InferencePool
from tercet_operator.controller.owned import MissingApiError, NameConflictError
from tercet_operator.kube.cache import InformerCache
from tercet_operator.kube.client import KubeApiError
from tercet_operator.kube.kinds import ACCELERATOR
from tercet_operator.render.workloads import workload_accelerators
from tercet_operator.status.ready import ReadyCondition, Reason

log = logging.getLogger(__name__)


class _AcceleratorError(Exception):
    """A pool's AcceleratorClass is unknown, or cannot be used as the spec stands."""

    def __init__(self, reason: Reason, message: str) -> None:
        super().__init__(message)
        self.reason = reason


def failure_condition(error: Exception, *, was_ready: bool) -> ReadyCondition | None:
    """None if the error says nothing about the pool, so that the reconcile is only retried."""
    match error:
        case _AcceleratorError():
            return ReadyCondition(error.reason, str(error))
        case ManifestError():
            return ReadyCondition(Reason.INVALID_SPEC, str(error))
        case MissingApiError():
            return ReadyCondition(Reason.MISSING_API, str(error))
        case NameConflictError():
            return ReadyCondition(Reason.NAME_CONFLICT, str(error))
        # A conflict is only a lost race, and a ready pool goes on serving while the API server is down.
        case KubeApiError() if error.code != HTTPStatus.CONFLICT and (error.refused or not was_ready):
            return ReadyCondition(Reason.APPLY_FAILED, str(error))
    return None


def check_accelerators(pool: InferencePool, accelerators: Accelerators) -> None:
    """Rendering would raise for an unknown class too, but these errors have reasons of their own."""
    try:
        workload_accelerators(pool, accelerators)
    except ManifestError as error:
        raise _AcceleratorError(Reason.UNKNOWN_ACCELERATOR, str(error)) from None
    try:
        require_vendor_images(pool, accelerators)
    except ManifestError as error:
        raise _AcceleratorError(Reason.VENDOR_IMAGE_NEEDED, str(error)) from None


def cluster_accelerators(cache: InformerCache) -> Accelerators:
    """The built-in classes, overridden by the cluster's. An invalid class counts as unknown."""
    accelerators = dict(builtin_accelerators())
    for cached in cache.all(ACCELERATOR):
        try:
            accelerators[cached.ref.name] = parse_accelerator(cached.body)
        except ManifestError as error:
            log.warning("AcceleratorClass %s cannot be used: %s", cached.ref.name, error)
            accelerators.pop(cached.ref.name, None)
    return accelerators
