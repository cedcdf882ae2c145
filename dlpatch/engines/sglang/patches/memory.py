"""Sizes the cache by the rule that all engines share, and lowers the context to what it holds."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from dlpatch.engines.sglang.pack import pack
from dlpatch.engines.sglang.speculation.settings import with_drafts
from dlpatch.engines.shared import active
from dlpatch.engines.shared.overrides import overridden
from dlpatch.engines.shared.resources.cache_size import (
    Demand,
    Memory,
    Wishes,
    activation_width,
    plan_cache,
    report_lowered_context,
)
from dlpatch.env import logger
from dlpatch.errors import UnsupportedError

if TYPE_CHECKING:
    from sglang.srt.managers.scheduler import Scheduler
    from sglang.srt.mem_cache.kv_cache_configurator import KVCacheConfigurator

# The scheduler rounds a prompt up to whole pages, and keeps one more page free.
_RESERVED_PAGES = 2
# The request table holds 32-bit slots.
_SLOT_BYTES = 4
# What SGLang's prefix cache keeps of a token, which is all that it takes in a model without attention.
_LEAST_TOKEN_BYTES = 16
_MOST_NUMBERED_TOKENS = 1 << 23
_CONFIGURATOR = "sglang.srt.mem_cache.kv_cache_configurator:KVCacheConfigurator"
_TELLS_CONTEXT = "SGLang lowers the context to what the cache holds."


@pack.replace(
    "sglang.srt.utils:get_available_gpu_memory",
    independent="It only probes the device.",
    reason="SGLang bypasses the platform for the devices that it knows, and ignores a cgroup limit.",
    remove_when="SGLang asks an out-of-tree platform for the free memory, whatever its device type.",
)
def free_gigabytes(
    device: str, gpu_id: int, distributed: bool = False, empty_cache: bool = True, cpu_group: Any = None
) -> float:
    if empty_cache:
        active.context().device.empty_cache()
    free = active.context().device.memory()[0]
    return (_minimum_across(cpu_group, free) if distributed else free) / 2**30


def _minimum_across(group: Any, value: int) -> int:
    import torch

    minimum = torch.tensor(value, device="cpu")
    torch.distributed.all_reduce(minimum, op=torch.distributed.ReduceOp.MIN, group=group)
    return int(minimum)


@pack.wrap(
    f"{_CONFIGURATOR}._profile_available_bytes",
    reason="SGLang gives the cache a fixed share of the memory. That is too much where other programs share "
    "it, and nothing beside large weights. It also accepts prompts that the cache does not hold.",
    remove_when="A platform can size the cache.",
)
def default_cache_size(
    original: Callable[..., int], self: KVCacheConfigurator, *args: Any, **kwargs: Any
) -> int:
    from sglang.srt.distributed.parallel_state import get_world_group
    from sglang.srt.runtime_context import get_server_args

    from dlpatch.engines.sglang.layers.caches import FULL, caches_of
    from dlpatch.engines.sglang.runner import pools

    # These are the options as the user gave them.
    given: Any = get_server_args()
    world, demand, caches = get_world_group(), _demand(self), caches_of(self.model_config)
    memory, allowed = _least_memory(world.cpu_group), None
    if given.mem_fraction_static:
        # SGLang would take its own share for the states.
        with overridden(type(self), "_handle_max_mamba_cache", lambda _, gigabytes: gigabytes):
            allowed = original(self, *args, **kwargs)
    option = "--max-total-tokens"
    blocks = given.max_total_tokens // demand.block_size if given.max_total_tokens else None
    beside = pools.Pools()
    if caches.states or self.is_hybrid_swa:
        promised = blocks or (demand.blocks_for_context() if given.context_length else 0)
        beside = pools.plan_pools(self, memory, demand, promised * demand.block_bytes, allowed)
        memory = replace(memory, free=memory.free - beside.bytes)
    if not caches.token_bytes(FULL):
        # The pages of such a cache are only numbers, and all the free memory would make too many.
        numbered = min(demand.context * demand.step_sequences, _MOST_NUMBERED_TOKENS) * _LEAST_TOKEN_BYTES
        memory = replace(memory, default_cache=numbered + demand.reserved_blocks * demand.block_bytes)
    elif allowed is not None:
        most = (allowed - beside.bytes) // demand.block_bytes
        if blocks is None:
            option, blocks = "--mem-fraction-static", most
        elif blocks > most:
            raise UnsupportedError(
                f"`--max-total-tokens` asks for {given.max_total_tokens} tokens, but `--mem-fraction-static` "
                f"leaves room for {most * demand.block_size}. Leave out one of them."
            )
    wishes = Wishes(
        context_option="--context-length",
        # Beside a size, SGLang takes the context as an upper bound.
        insists_on_context=given.context_length is not None and blocks is None,
        size_option=option,
        blocks=blocks,
    )
    plan = plan_cache(memory, demand, wishes)
    self.model_config.context_len = plan.context
    tokens = plan.blocks * demand.block_size
    caches.sizes = tokens, beside.window_tokens(tokens)
    if world.rank_in_group == 0:
        report_lowered_context(demand.context, plan.context, option)
        logger.info("The cache holds %d tokens. %s", tokens, beside.describe(tokens))
    return plan.blocks * demand.block_bytes


@pack.replace(
    f"{_CONFIGURATOR}.config_from_budget",
    independent="The sizes come from `default_cache_size`.",
    reason="SGLang divides the cache's bytes by what a token would take in its own pool.",
    remove_when="A platform can size the cache.",
)
def planned_tokens(self: KVCacheConfigurator, budget_bytes: int, *, cap_tokens: int | None = None) -> Any:
    from sglang.srt.model_executor.pool_configurator import MemoryPoolConfig

    from dlpatch.engines.sglang.layers.caches import caches_of

    tokens, in_windows = caches_of(self.model_config).sizes
    tokens = min(tokens, cap_tokens or tokens)
    if not self.is_hybrid_swa:
        return MemoryPoolConfig(tokens)
    return MemoryPoolConfig(tokens, full_max_total_num_tokens=tokens, swa_max_total_num_tokens=in_windows)


@pack.wrap(
    f"{_CONFIGURATOR}._build_token_to_kv_pool",
    reason="SGLang gives every layer the same cache, though layers differ in dtype and width, or share one.",
    remove_when="An attention backend can choose each layer's cache.",
)
def own_caches(original: Callable[..., Any], self: KVCacheConfigurator, *args: Any, **kwargs: Any) -> Any:
    from sglang.srt.mem_cache import kv_cache_configurator

    from dlpatch.engines.sglang.layers.caches import without_pool

    # The pool for sparse attention holds FP8 keys, in pages of one size.
    dense = overridden(kv_cache_configurator, "is_deepseek_dsa", lambda config: False)
    with without_pool(self.model_config), dense:
        return original(self, *args, **kwargs | {"is_dsa_model": False})


def _least_memory(group: Any) -> Memory:
    """Returns the memory of the poorest rank, because all ranks must come to the same plan."""
    import gc

    device = active.context().device
    # What the loader has left in cycles would count as used.
    gc.collect()
    device.empty_cache()
    default = device.default_cache_bytes()
    return Memory(
        free=_minimum_across(group, device.memory()[0]),
        is_host=device.is_host,
        default_cache=default and _minimum_across(group, default),
    )


def _demand(configurator: KVCacheConfigurator) -> Demand:
    from sglang.srt.runtime_context import get_parallel, get_schedule

    from dlpatch.engines.sglang.layers.caches import FULL, caches_of
    from dlpatch.engines.sglang.runner.graphs import wants_graphs

    model, schedule = configurator.model_config, get_schedule()
    chunk = schedule.chunked_prefill_size or 0
    tokens = chunk if chunk > 0 else max(schedule.max_prefill_tokens, model.context_len)
    sequences = schedule.max_running_requests if model.is_generation and wants_graphs() else 0
    demand = Demand(
        context=model.context_len,
        block_size=schedule.page_size,
        block_bytes=schedule.page_size * max(caches_of(model).token_bytes(FULL), _LEAST_TOKEN_BYTES),
        reserved_blocks=_RESERVED_PAGES,
        # Data-parallel attention gathers every replica's tokens for the rest of a layer.
        step_tokens=tokens * get_parallel().attn_dp_size,
        step_sequences=schedule.max_running_requests,
        activation_width=activation_width(model.hf_text_config, get_parallel().tp_size),
        vocabulary=model.vocab_size,
        table_bytes=schedule.max_running_requests * _SLOT_BYTES,
        graph_sizes=active.context().graph_sizes(sequences),
        # These graphs give logits.
        graph_width=model.vocab_size,
    )
    return with_drafts(demand, active.context())


@pack.wrap(
    "sglang.srt.managers.scheduler:Scheduler.get_init_info",
    reason="Only the scheduler knows that the context was lowered.",
    remove_when=_TELLS_CONTEXT,
)
def send_context(original: Callable[[Any], dict[str, Any]], self: Scheduler) -> dict[str, Any]:
    return original(self) | {"fitted_context_len": self.tp_worker.model_runner.model_config.context_len}


@pack.wrap(
    "sglang.srt.entrypoints.engine:Engine._launch_subprocesses",
    reason="The server would advertise a context that the cache does not hold.",
    remove_when=_TELLS_CONTEXT,
)
def adopt_context(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    launched = original(*args, **kwargs)
    manager, _, _, schedulers, *_ = launched
    # With several tokenizer workers, this process has only their router.
    if hasattr(manager, "model_config"):
        context = schedulers.scheduler_infos[0].get("fitted_context_len", manager.model_config.context_len)
        # Older releases check requests against a copy.
        manager.model_config.context_len = manager.context_len = context
    return launched
