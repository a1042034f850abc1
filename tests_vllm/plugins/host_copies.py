"""Loaded by a vLLM server, so that its KV offloading runs on a CPU.

vLLM moves blocks with GPU streams, and refuses to offload without them. This replaces that copy alone. The
connectors, the keys, the tier's size and its eviction stay vLLM's.
"""

import torch
from vllm.v1.kv_offload.base import OffloadingWorker, TransferResult
from vllm.v1.kv_offload.cpu.spec import CPUOffloadingSpec


class HostCopies(CPUOffloadingSpec):
    def get_worker(self, kv_caches):
        return Copier(kv_caches, self.num_chunks)


class Copier(OffloadingWorker):
    def __init__(self, kv_caches, blocks):
        self._hot = [it.tensor.view(torch.int8).view(-1, it.page_size_bytes) for it in kv_caches.tensors]
        self._warm = [hot.new_zeros(blocks, hot.shape[1]) for hot in self._hot]
        self._finished = []

    def submit_store(self, job_id, src_spec, dst_spec):
        return self._copy(job_id, self._hot, src_spec.block_ids, self._warm, dst_spec.block_ids)

    def submit_load(self, job_id, src_spec, dst_spec):
        return self._copy(job_id, self._warm, src_spec.block_ids, self._hot, dst_spec.block_ids)

    def get_finished(self):
        finished, self._finished = self._finished, []
        return finished

    def wait(self, job_ids):
        """Each copy is done when it is submitted."""

    def _copy(self, job_id, sources, source_blocks, targets, target_blocks):
        for source, target in zip(sources, targets, strict=True):
            target[target_blocks.tolist()] = source[source_blocks.tolist()]
        self._finished.append(TransferResult(job_id, success=True))
        return True
