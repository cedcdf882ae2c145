"""One rank: its device, its place in the process group, and the calls that vLLM's executors make."""

from __future__ import annotations

from dataclasses import replace
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from vllm.config import set_current_vllm_config
from vllm.distributed.parallel_state import ensure_model_parallel_initialized, init_distributed_environment
from vllm.utils.torch_utils import set_random_seed
from vllm.v1.worker.worker_base import CompilationTimes, WorkerBase

from dlpatch.engines.shared import active
from dlpatch.engines.shared.resources.warm_up import warm_up
from dlpatch.engines.vllm import compat
from dlpatch.engines.vllm.lean.limits import refusal
from dlpatch.engines.vllm.lean.runner import Runner
from dlpatch.engines.vllm.runner.caches import check_groups
from dlpatch.engines.vllm.worker import memory, ranks
from dlpatch.errors import UnsupportedError

if TYPE_CHECKING:
    from vllm.v1.core.sched.output import GrammarOutput, SchedulerOutput
    from vllm.v1.kv_cache_interface import KVCacheConfig
    from vllm.v1.outputs import DraftTokenIds, ModelRunnerOutput

__all__ = ["Worker"]


class Worker(WorkerBase):
    """The worker that the platform names. It hands the context of its process to the runner."""

    model_runner: Runner
    local_rank: int
    block_size: int

    def init_device(self) -> None:
        self._context = active.context()
        parallel = self.parallel_config
        self.local_rank = ranks.bind_device(parallel, self.local_rank, self._context)
        self.device = self._context.device.torch_device
        seconds = parallel.distributed_timeout_seconds
        init_distributed_environment(
            parallel.world_size,
            self.rank,
            self.distributed_init_method,
            self.local_rank,
            self._context.vendor.collective_backend,
            None if seconds is None else timedelta(seconds=seconds),
        )
        ensure_model_parallel_initialized(parallel.tensor_parallel_size, parallel.pipeline_parallel_size)
        set_random_seed(self.model_config.seed)

    def load_model(self, *, load_dummy_weights: bool = False) -> None:
        self.block_size = self.cache_config.block_size
        with set_current_vllm_config(self.vllm_config):
            self.model_runner = Runner(self.vllm_config, self._context)

    def get_model(self) -> Any:
        return self.model_runner.model

    def get_supported_tasks(self) -> tuple[str, ...]:
        return ("generate",)

    def get_kv_cache_spec(self) -> dict[str, Any]:
        layers = self.model_runner.attention_layers.items()
        specs = {name: compat.LAYER_CACHE_SPEC.read(layer)(self.vllm_config) for name, layer in layers}
        # In some releases a sliding-window layer picks a block size of its own.
        return {name: replace(spec, block_size=self.block_size) for name, spec in specs.items()}

    def determine_available_memory(self) -> int:
        return memory.cache_bytes(self.vllm_config, self.get_model(), self._context)

    def update_max_model_len(self, max_model_len: int) -> None:
        self.model_config.max_model_len = max_model_len

    def initialize_from_config(self, kv_cache_config: KVCacheConfig) -> None:
        check_groups(kv_cache_config, self.block_size)
        self.cache_config.num_gpu_blocks = kv_cache_config.num_blocks
        self.model_runner.allocate_cache(kv_cache_config.num_blocks)

    def compile_or_warm_up_model(self) -> CompilationTimes:
        # A layer that cannot run on this device must stop the start, not the first request.
        warm_up(active.context(), self.model_runner.run_idle_step, self.model_config.get_vocab_size())
        return CompilationTimes(0.0, 0.0)

    def execute_model(self, scheduler_output: SchedulerOutput) -> ModelRunnerOutput | None:
        return self.model_runner.execute(scheduler_output)

    def sample_tokens(self, grammar_output: GrammarOutput | None) -> ModelRunnerOutput:
        return self.model_runner.sample(grammar_output)

    def take_draft_token_ids(self) -> DraftTokenIds | None:
        drafts, self.model_runner.drafts = self.model_runner.drafts, None
        return drafts

    def execute_dummy_batch(self) -> None:
        self.model_runner.run_idle_step()

    def synchronize_device(self) -> None:
        self._context.device.synchronize()

    def reset_encoder_cache(self) -> None:
        self.model_runner.images.clear()

    def profile(self, *args: Any, **kwargs: Any) -> None:
        raise UnsupportedError(refusal("profiler"))

    def sleep(self, level: int = 1) -> None:
        raise UnsupportedError(refusal("sleep_mode"))
