"""Sizes the pools that grow with the number of requests: recurrent states, and the pages of windows."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from sglang.srt.runtime_context import get_context, get_disagg, get_schedule, get_server_args

from dlpatch.engines.sglang.disaggregation.settings import role
from dlpatch.engines.sglang.layers.caches import FULL, WINDOW, caches_of
from dlpatch.engines.sglang.speculation.settings import draft_tokens
from dlpatch.engines.shared.resources.cache_size import Demand, Memory, Wishes, plan_cache
from dlpatch.errors import UnsupportedError

if TYPE_CHECKING:
    from sglang.srt.mem_cache.kv_cache_configurator import KVCacheConfigurator

__all__ = ["Pools", "plan_pools"]

# Windows take at most this much of what the rule gives a cache.
_WINDOW_SHARE = 0.5
_DEFAULT = Wishes(
    context_option="--context-length", insists_on_context=False, size_option="--max-total-tokens"
)


@dataclass(frozen=True)
class Pools:
    bytes: int = 0
    slots: int = 0
    #: The tokens that the windows of one request need, and the most that the pool for windows may hold.
    window_limits: tuple[int, int] = (0, 0)

    def window_tokens(self, cache_tokens: int) -> int:
        """Returns the size of the pool for windows. A token is there only while it is in the cache too."""
        least, most = self.window_limits
        return max(least, min(most, cache_tokens))

    def describe(self, cache_tokens: int) -> str:
        windows = self.window_tokens(cache_tokens)
        parts = {
            f"Layers with a window hold {windows}.": windows,
            f"States have {self.slots} slots.": self.slots,
        }
        return " ".join(text for text, count in parts.items() if count)


def plan_pools(
    configurator: KVCacheConfigurator, memory: Memory, demand: Demand, promised: int, allowed: int | None
) -> Pools:
    """Gives each pool what all running requests need, within its share, and at least what one needs.

    `promised` are the bytes that the user's options ask of the cache, and `allowed` their bound on all.
    """
    caches, page = caches_of(configurator.model_config), demand.block_size
    budget = spare = allowed or 0
    if allowed is None:
        # The rule, for a cache that no context makes larger.
        short = replace(demand, context=page)
        budget = plan_cache(memory, short, _DEFAULT).blocks * demand.block_bytes
        spare = demand.blocks_within(memory.free) * demand.block_bytes
    spare -= promised
    slots, limits, taken = 0, (0, 0), 0
    if caches.states:
        slots = _state_slots(configurator, caches.slot_bytes(), budget, spare)
        get_context().override("dlpatch", max_mamba_cache_size=slots)
        if role() == "decode":
            # SGLang adds slots for the requests whose cache is on its way.
            slots += get_disagg().disaggregation_decode_extra_slots * configurator._calculate_mamba_ratio()
        # Each draft of a running request has a state too.
        running = min(slots // configurator._calculate_mamba_ratio(), get_schedule().max_running_requests)
        taken = (slots + 1 + running * (draft_tokens() - 1)) * caches.slot_bytes()
    if configurator.is_hybrid_swa:
        token_bytes = max(caches.token_bytes(WINDOW), 1)
        limits = _window_limits(configurator, demand, token_bytes, budget - taken, spare - taken)
        taken += (limits[1] + page) * token_bytes
    if taken > memory.free:
        raise UnsupportedError(
            f"The recurrent states and the windows need {taken / 2**20:.1f} MiB on each rank, but a rank has "
            f"only {memory.free / 2**20:.1f} MiB free beside the weights. Lower `--max-mamba-cache-size` or "
            "`--chunked-prefill-size`, or free some memory."
        )
    return Pools(taken, slots, limits)


def _state_slots(configurator: KVCacheConfigurator, slot_bytes: int, budget: int, spare: int) -> int:
    schedule, given = get_schedule(), _given()
    if given.max_mamba_cache_size:
        return int(given.max_mamba_cache_size)
    # With the prefix cache, a request also holds snapshots.
    each, ratio = configurator._calculate_mamba_ratio(), schedule.mamba_full_memory_ratio
    share = ratio / (1 + ratio) if caches_of(configurator.model_config).paged else 1
    affordable = int(min(budget * share, spare)) // slot_bytes - 1
    affordable = affordable * each // (each + draft_tokens() - 1)
    return int(max(each, min(each * schedule.max_running_requests, affordable)))


def _window_limits(
    configurator: KVCacheConfigurator, demand: Demand, token_bytes: int, budget: int, spare: int
) -> tuple[int, int]:
    from sglang.srt.model_executor.pool_configurator import compute_swa_request_cap

    page, window = demand.block_size, configurator.sliding_window_size or 0

    def needed_by(requests: int) -> int:
        cap = compute_swa_request_cap(
            page_size=page, window=window, attn_dp_size=1, max_running_requests=requests
        )
        if role() == "decode":
            return int(cap)
        # SGLang counts each chunk in flight, whatever the context and even where chunks are switched off.
        chunks = 1 if get_schedule().disable_overlap_schedule else 2
        counted = get_schedule().chunked_prefill_size or 0
        return int(cap + chunks * (min(demand.step_tokens, demand.context) - counted))

    if ratio := _given().swa_full_tokens_ratio:
        # Each token of the cache then comes with this share of a token here.
        wanted = int(ratio * budget / (demand.block_bytes / page + ratio * token_bytes))
        wanted = min(wanted, int(ratio * (_given().max_total_tokens or wanted / ratio)))
    else:
        share = _WINDOW_SHARE if caches_of(configurator.model_config).token_bytes(FULL) else 1
        # Without other layers, the rest of the memory serves the prefix cache.
        wanted = int(budget * share) // token_bytes
        wanted = min(wanted, needed_by(demand.step_sequences)) if share < 1 else wanted
    least = -(-needed_by(1) // page) * page
    return least, max(least, min(wanted, spare // token_bytes) // page * page)


def _given() -> Any:
    """Returns the options as the user gave them."""
    return get_server_args()
