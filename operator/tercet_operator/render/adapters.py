"""Puts a pool's LoRA adapters where its servers read them.

vLLM would download an adapter from its branch's head, so two pods could get different weights. Instead an
init container copies each from the hub or the model cache, at its recorded commit. A folder is read in place.
"""

from pathlib import Path

from tercet_core.models.adapters import LocalAdapter
from tercet_core.models.fetch import FetchSettings
from tercet_core.resources.pool import AdapterSpec, InferencePool
from tercet_operator.kube.kinds import Object
from tercet_operator.render import pods
from tercet_operator.render.defaults import record_for
from tercet_operator.render.fetchers import ADAPTERS, add_fetcher
from tercet_operator.render.workloads import Workload

_FOLDER = Path("/var/cache/tercet/adapters")
_DEFAULT_RANK = 16
"""Until the fetch Job has reported. Deployments are paused meanwhile."""


def adapters_in_pod(pool: InferencePool) -> list[LocalAdapter]:
    copied, found = _from_hub(pool), []
    for adapter in pool.spec.adapters():
        folder = _FOLDER / str(copied.index(adapter)) if adapter in copied else Path(adapter.source)
        record = record_for(adapter, pool.status.models)
        found.append(LocalAdapter(folder, (record and record.adapter_rank) or _DEFAULT_RANK))
    return found


def mount_adapters(pool: InferencePool, pod: Object) -> None:
    if _from_hub(pool):
        pods.mount(pod, ADAPTERS, _FOLDER, {"emptyDir": {}}, read_only=False)


def add_adapter_fetcher(workload: Workload, pod: Object) -> None:
    if adapters := tuple(it.to_settings() for it in _from_hub(workload.pool)):
        add_fetcher(workload, pod, ADAPTERS, FetchSettings(models=(), adapters=adapters, copy_to=_FOLDER))


def _from_hub(pool: InferencePool) -> list[AdapterSpec]:
    """By then the fetch Job's commit is the revision of each adapter that is not a folder."""
    return [adapter for adapter in pool.spec.adapters() if adapter.revision]
