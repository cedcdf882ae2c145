"""Copies blocks between the cache and the host's memory, for vLLM's two offloading connectors.

vLLM decides what to keep and to evict. A block is a row of every pool, whichever layers or states it serves,
so the vendor's layout does not matter. The copies run on the model's thread, in order with its steps.
"""

from __future__ import annotations

import ctypes
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor
from vllm.distributed.kv_transfer.kv_connector.v1.offloading.config import get_offloading_group_ids
from vllm.distributed.kv_transfer.kv_connector.v1.offloading_connector import OffloadingConnector
from vllm.distributed.kv_transfer.kv_connector.v1.simple_cpu_offload_connector import (
    SimpleCPUOffloadConnector,
)
from vllm.v1.kv_offload.base import CanonicalKVCacheRef, CanonicalKVCaches, CanonicalKVCacheTensor
from vllm.v1.kv_offload.cpu.engines.base import CopyBatch, CopyEngine, CopyStream
from vllm.v1.kv_offload.cpu.platforms.base import DeviceRuntime, RuntimeCapabilities

from dlpatch.kernels.transfer import upload

if TYPE_CHECKING:
    from vllm.v1.simple_kv_offload.worker import SimpleCPUOffloadWorker

__all__ = ["Offloading", "SimpleOffloading"]


class Offloading(OffloadingConnector):
    """Goes before `OffloadingConnector`."""

    def register_kv_caches(self, kv_caches: dict[str, Tensor]) -> None:
        pools, worker = _rows_of(kv_caches), self.connector_worker
        rows = [CanonicalKVCacheTensor(pool.view(torch.int8), pool[0].nbytes) for pool in pools]
        whole = [CanonicalKVCacheRef(index, row.page_size_bytes) for index, row in enumerate(rows)]
        worker.spec._runtime = _Runtime(pools)
        groups = get_offloading_group_ids(self._kv_cache_config)
        worker._init_worker(CanonicalKVCaches(rows, [whole for _ in groups]))


class _Runtime(DeviceRuntime):
    capabilities = RuntimeCapabilities(cpu_offload=True)

    def __init__(self, pools: Sequence[Tensor]) -> None:
        self._pools = pools

    def create_copy_engine(self, *, device_to_cpu: bool, **hints: Any) -> CopyEngine:
        return _Engine(self._pools, device_to_cpu)


class _Engine(CopyEngine):
    def __init__(self, pools: Sequence[Tensor], device_to_cpu: bool) -> None:
        self._pools, self.device_to_cpu = pools, device_to_cpu

    def new_stream(self) -> CopyStream:
        return _Stream(self._pools, self.device_to_cpu)

    def new_batch(self, num_ops: int) -> CopyBatch:
        return CopyBatch(
            np.empty(num_ops, np.uint64), np.empty(num_ops, np.uint64), np.empty(num_ops, np.int64)
        )


class _Stream(CopyStream):
    """Its copies are done, or queued before the next step, when `submit` returns. So nothing ever waits."""

    def __init__(self, pools: Sequence[Tensor], stores: bool) -> None:
        self._pools, self._stores, self._seconds = pools, stores, 0.0

    def submit(self, batch: CopyBatch, num_ops: int) -> None:
        began, ends = time.perf_counter(), (batch.src_ptrs[:num_ops], batch.dst_ptrs[:num_ops])
        on_device, on_host = ends if self._stores else ends[::-1]
        for pool in self._pools:
            offsets, size = on_device.astype(np.int64) - pool.data_ptr(), pool[0].nbytes
            if not (is_here := (offsets >= 0) & (offsets < pool.nbytes)).any():
                continue
            blocks, places = (offsets[is_here] // size).tolist(), on_host[is_here].tolist()
            if self._stores:
                rows = _read(pool, blocks)
                for number, place in enumerate(places):
                    ctypes.memmove(place, rows.data_ptr() + number * size, size)
            else:
                rows = torch.empty(len(blocks), pool.shape[1], dtype=pool.dtype, device="cpu")
                for number, place in enumerate(places):
                    ctypes.memmove(rows.data_ptr() + number * size, place, size)
                _write(pool, blocks, rows)
        self._seconds = time.perf_counter() - began

    def done(self) -> bool:
        return True

    def elapsed_seconds(self) -> float:
        return self._seconds

    def synchronize(self, *others: CopyStream) -> None:
        pass

    wait_for = wait_for_compute = make_compute_wait = abort = synchronize


class SimpleOffloading(SimpleCPUOffloadConnector):
    """Goes before `SimpleCPUOffloadConnector`."""

    def register_kv_caches(self, kv_caches: dict[str, Tensor]) -> None:
        worker: SimpleCPUOffloadWorker = self.worker_handler
        pools = _rows_of(kv_caches)
        blocks = worker._resolve_num_cpu_blocks(worker.cpu_capacity_bytes, sum(p[0].nbytes for p in pools))
        worker._backend = _HostBlocks(pools, blocks)

    def wait_for_save(self) -> None:
        """vLLM's own first records an event on CUDA's stream."""
        worker: SimpleCPUOffloadWorker = self.worker_handler
        if (orders := worker._connector_metadata) and orders.store_gpu_blocks:
            blocks = orders.store_gpu_blocks, orders.store_cpu_blocks
            worker._backend.launch_copy(*blocks, True, orders.store_event, worker._store_events)


class _HostBlocks:
    """Stands where vLLM has its copy backend, and for the events of its copies, which are always done."""

    def __init__(self, pools: Sequence[Tensor], blocks: int) -> None:
        self._pairs = [(pool, pool.new_empty(blocks, pool.shape[1], device="cpu")) for pool in pools]

    def launch_copy(
        self, sources: list[int], targets: list[int], is_store: bool, event_idx: int, events_list: list[Any]
    ) -> None:
        for pool, host in self._pairs:
            if is_store:
                _write(host, targets, _read(pool, sources))
            else:
                _write(pool, targets, _read(host, sources))
        events_list.append((event_idx, self))

    def query(self) -> bool:
        return True

    def synchronize(self) -> None:
        pass

    def shutdown(self) -> None:
        self._pairs = []


def _rows_of(pools: dict[str, Tensor]) -> list[Tensor]:
    return [pool.flatten(1) for pool in pools.values() if pool.numel()]


def _read(pool: Tensor, blocks: list[int]) -> Tensor:
    return pool.index_select(0, upload(blocks, pool.device, torch.int64)).cpu()


def _write(pool: Tensor, blocks: list[int], rows: Tensor) -> None:
    with torch.inference_mode():
        pool.index_copy_(0, upload(blocks, pool.device, torch.int64), upload(rows, pool.device))
