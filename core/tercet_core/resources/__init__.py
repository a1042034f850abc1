"""The custom resources as pydantic models. The CRDs and the field reference are generated from them."""

from tercet_core.resources.accelerator import (
    ACCELERATOR_KIND,
    ACCELERATOR_PLURAL,
    AcceleratorClass,
    builtin_accelerators,
)
from tercet_core.resources.base import API_VERSION, GROUP, VERSION
from tercet_core.resources.pool import POOL_KIND, POOL_PLURAL, InferencePool, WorkerSpec
from tercet_core.resources.role import RoleSpec
from tercet_core.resources.status import ModelStatus, PoolCondition, PoolStatus, RoleStatus

__all__ = [
    "ACCELERATOR_KIND",
    "ACCELERATOR_PLURAL",
    "API_VERSION",
    "GROUP",
    "POOL_KIND",
    "POOL_PLURAL",
    "VERSION",
    "AcceleratorClass",
    "InferencePool",
    "ModelStatus",
    "PoolCondition",
    "PoolStatus",
    "RoleSpec",
    "RoleStatus",
    "WorkerSpec",
    "builtin_accelerators",
]
