"""One rank, from vLLM 0.34 on: vLLM's own worker, on the vendor's device."""

from __future__ import annotations

# Importing vLLM's worker builds the stand-ins, which need the ops. If a pack patched those just then, the
# other stand-ins would be built from a module that is half imported.
import dlpatch.kernels.contracts  # noqa: F401

# isort: split

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from vllm.triton_utils import HAS_TRITON
from vllm.utils.gc_utils import freeze_gc_heap
from vllm.utils.torch_utils import set_random_seed
from vllm.v1.worker import gpu_worker
from vllm.v1.worker.worker_base import CompilationTimes

from dlpatch.engines.shared import active
from dlpatch.engines.shared.resources.sleep import CACHE, WEIGHTS, Sleeper
from dlpatch.engines.shared.resources.warm_up import warm_up
from dlpatch.engines.vllm.runner.caches import layers_with_cache
from dlpatch.engines.vllm.runner.runner import Runner
from dlpatch.engines.vllm.support import SUPPORT
from dlpatch.engines.vllm.worker import memory, ranks
from dlpatch.env import logger
from dlpatch.errors import UnsupportedError
from dlpatch.kernels.layouts import restore_layouts

__all__ = ["Worker"]


class Worker(gpu_worker.Worker):
    """The worker that the platform names. It hands the context of its process to the runner."""

    model_runner: Runner
    local_rank: int

    def init_device(self) -> None:
        self._context = context = active.context()
        if context.capabilities.triton and not HAS_TRITON:
            raise UnsupportedError(
                f"On the vendor {context.vendor.name}, vLLM's runner uses Triton, but finds none. "
                "Install the Triton that belongs to this device's torch."
            )
        self.local_rank = ranks.bind_device(self.parallel_config, self.local_rank, context)
        self.device = context.device.torch_device
        self._sleeper = Sleeper(context.device)
        gpu_worker.init_worker_distributed_environment(
            self.vllm_config,
            self.rank,
            self.distributed_init_method,
            self.local_rank,
            context.vendor.collective_backend,
        )
        set_random_seed(self.model_config.seed)
        self._init_workspace_and_model_runner()

    def _make_model_runner(self) -> Runner:
        return Runner(self.vllm_config, self._context)

    def _maybe_get_memory_pool_context(self, tag: str) -> AbstractContextManager[None]:
        # Sleep needs no allocator of its own here.
        return nullcontext()

    def load_model(self, *args: Any, **kwargs: Any) -> None:
        threads = torch.get_num_threads()
        super().load_model(*args, **kwargs)
        if self._context.device.is_host:
            # vLLM leaves one thread to a worker, as if that only fed an accelerator.
            torch.set_num_threads(threads)

    def determine_available_memory(self) -> int:
        return memory.cache_bytes(self.vllm_config, self.get_model(), self._context)

    def compile_or_warm_up_model(self) -> CompilationTimes:
        # A layer that cannot run on this device must stop the start, not the first request.
        warm_up(self._context, self.execute_dummy_batch, self.model_config.get_vocab_size())
        # Data-parallel engines must not draw the same seeds for their requests.
        set_random_seed((self.model_config.seed + self.parallel_config.data_parallel_index) % 2**32)
        freeze_gc_heap()
        return CompilationTimes(0.0, 0.0)

    def synchronize_device(self) -> None:
        self._context.device.synchronize()

    def sleep(self, level: int = 1) -> None:
        restore_layouts()
        discarded = self._discardable_parameters(self.get_model()) if level == 2 else set()
        if discarded:
            logger.warning("Sleep at level 2 discards the weights. Load them again before the next request.")
        models = filter(None, (self.get_model(), self.get_draft_model()))
        self.discard((CACHE,))
        self._sleeper.release(
            WEIGHTS, [x for model in models for x in (*model.parameters(), *model.buffers())], discarded
        )

    def discard(self, tags: Sequence[str]) -> None:
        if set(tags) != {CACHE}:
            raise UnsupportedError(f"Only the tag {CACHE} can be discarded, not {tags}. Sleep instead.")
        self.model_runner.clear_graphs()
        caches = [cache for layer in layers_with_cache(self.vllm_config).values() for cache in layer.kv_cache]
        self._sleeper.release(CACHE, caches, {cache.data_ptr() for cache in caches})

    def wake_up(self, tags: list[str] | None = None) -> None:
        for tag in tags or (WEIGHTS, CACHE):
            self._sleeper.restore(tag)

    def execute_model(self, scheduler_output: Any) -> Any:
        if scheduler_output.total_num_scheduled_tokens:
            self._sleeper.require_awake(WEIGHTS, CACHE)
        return super().execute_model(scheduler_output)

    def reload_weights(self, *args: Any, **kwargs: Any) -> None:
        self._begin_update()
        super().reload_weights(*args, **kwargs)

    def _start_weight_update(self, *args: Any, **kwargs: Any) -> None:
        self._begin_update()
        super()._start_weight_update(*args, **kwargs)

    def finish_weight_update(self) -> None:
        # A step in between may have captured graphs again.
        self.model_runner.clear_graphs()
        super().finish_weight_update()

    def _begin_update(self) -> None:
        if self.vllm_config.kv_transfer_config:
            SUPPORT.refuse("new weights on a prefill or decode node", "Start both nodes again instead.")
        if self.parallel_config.enable_eplb:
            SUPPORT.refuse("new weights with expert load balancing", "Start the engine again instead.")
        self._sleeper.require_awake(WEIGHTS)
        self.model_runner.clear_graphs()

    def save_sharded_state(self, *args: Any, **kwargs: Any) -> None:
        self._sleeper.require_awake(WEIGHTS)
        if self.parallel_config.enable_eplb:
            SUPPORT.refuse("saving the shards of balanced experts", "Leave out `enable_eplb`.")
        if self.vllm_config.quant_config is not None:
            SUPPORT.refuse("saving the shards of a quantised model", "Its weights are packed for one kernel.")
        super().save_sharded_state(*args, **kwargs)

    def checkpoint_prepare(self) -> None:
        SUPPORT.require("process_checkpoints")

    def checkpoint_restore(self, *args: Any, **kwargs: Any) -> None:
        SUPPORT.require("process_checkpoints")

    def elastic_ep_execute(self, *args: Any, **kwargs: Any) -> None:
        SUPPORT.require("elastic_experts")
