"""The one rule by which every engine sizes its cache and its context. All figures are for one rank."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from dlpatch.env import logger
from dlpatch.errors import UnsupportedError

__all__ = ["Demand", "Memory", "Plan", "Wishes", "activation_width", "plan_cache", "report_lowered_context"]

# This many float32 copies of the widest activation, or of the logits, may be alive at once.
_STEP_BYTES_PER_VALUE = 4 * 4
# An allowance for what the device's runtime keeps of each graph, which torch's allocator does not see.
_RUNTIME_BYTES_PER_GRAPH = 16 << 20
# What a cache that nobody sized may take of the free memory. A host has other programs to run.
_SHARE_OF_A_DEVICE = 0.9
_SHARE_OF_A_HOST = 0.8


@dataclass(frozen=True, kw_only=True)
class Memory:
    """What a rank has once the weights are loaded."""

    free: int
    is_host: bool
    #: The vendor's default size of the cache. None: all that is free.
    default_cache: int | None = None


@dataclass(frozen=True, kw_only=True)
class Demand:
    """What a model and its engine need."""

    context: int
    block_size: int
    block_bytes: int
    #: Blocks of the cache that a single sequence cannot fill.
    reserved_blocks: int
    #: The most tokens and sequences in one step.
    step_tokens: int
    step_sequences: int
    activation_width: int
    vocabulary: int
    #: Set if the engine frees the blocks that have left a sliding window of this many tokens.
    window: int | None = None
    #: What the engine's tables take for each token of the context.
    table_bytes: int = 0
    #: The batch sizes of the graphs that the start captures.
    graph_sizes: Sequence[int] = ()
    #: The values that a graph takes and gives for each sequence.
    graph_width: int = 0

    def blocks_for_context(self) -> int:
        tokens = self.context
        if self.window:
            # A window seldom begins where a block does.
            tokens = min(tokens, self.window + self.step_tokens + self.block_size)
        return -(-tokens // self.block_size) + self.reserved_blocks

    def working_bytes(self, blocks: int) -> int:
        """Estimates the memory that is needed beside the cache. Measuring would cost a prefill at each start.

        A step has no more tokens than the cache holds, and only a sequence's last token gets logits.
        """
        tokens = blocks * self.block_size
        activations = min(self.step_tokens, tokens) * self.activation_width
        logits = min(self.step_sequences, blocks) * self.vocabulary
        tables = min(self.context, tokens) * self.table_bytes
        return max(activations, logits) * _STEP_BYTES_PER_VALUE + tables + self.graph_bytes(blocks)

    def graph_bytes(self, blocks: int) -> int:
        """Estimates what the graphs hold, which no eager step can use.

        They share the activations of the largest. Each has its own inputs, result and block table.
        """
        sizes = self.graph_sizes
        shared = max(sizes, default=0) * max(self.activation_width, self.graph_width) * _STEP_BYTES_PER_VALUE
        row = self.graph_width + min(-(-self.context // self.block_size), blocks)
        return shared + sum(sizes) * row * 4 + len(sizes) * _RUNTIME_BYTES_PER_GRAPH

    def blocks_within(self, budget: float, share: float = 1.0) -> int:
        """Returns the most blocks that take at most `share` of what the working memory leaves of `budget`."""

        def is_too_many(blocks: int) -> bool:
            return blocks * self.block_bytes > share * (budget - self.working_bytes(blocks))

        counts = range(1, int(budget) // self.block_bytes + 1)
        return bisect_left(counts, True, key=is_too_many)


@dataclass(frozen=True, kw_only=True)
class Wishes:
    """What the user asked for, with the engine's names of the options."""

    context_option: str
    #: Set if a shorter context is an error.
    insists_on_context: bool
    #: The option that gave `blocks`, or else the one to recommend.
    size_option: str
    blocks: int | None = None


@dataclass(frozen=True)
class Plan:
    blocks: int
    context: int


def plan_cache(memory: Memory, demand: Demand, wishes: Wishes) -> Plan:
    """Returns the size of the cache, and the context that it holds.

    Raises `UnsupportedError` if what the user asked for does not fit, or if nothing does.
    """
    needed = demand.blocks_for_context()
    blocks = _default_blocks(memory, demand, wishes) if wishes.blocks is None else wishes.blocks
    size, free = _amount(blocks * demand.block_bytes), _amount(memory.free)
    if blocks * demand.block_bytes > max(memory.free, 0):
        raise UnsupportedError(
            f"`{wishes.size_option}` asks for a cache of {size} on each rank, but a rank has only {free} "
            "free beside the weights. Lower it, or leave it out."
        )
    if blocks >= needed:
        return Plan(blocks, demand.context)
    tokens = max(0, blocks - demand.reserved_blocks) * demand.block_size
    if tokens and not wishes.insists_on_context:
        return Plan(blocks, tokens)
    if wishes.blocks is None:
        cause = f"The {free} that a rank has free beside the weights leave room for {tokens} tokens"
        remedy = "free some memory, or choose a smaller or quantised model"
    else:
        cause = f"`{wishes.size_option}` gives a cache of {size}, which holds a context of {tokens} tokens"
        remedy = f"raise `{wishes.size_option}` or leave it out"
    if not tokens:
        raise UnsupportedError(f"{cause}, so no request could run. To start, {remedy}.")
    raise UnsupportedError(
        f"{cause}, but `{wishes.context_option}` asks for {demand.context}, which need "
        f"{_amount(needed * demand.block_bytes)}. Lower `{wishes.context_option}`, or {remedy}."
    )


def _default_blocks(memory: Memory, demand: Demand, wishes: Wishes) -> int:
    needed = demand.blocks_for_context()
    blocks = demand.blocks_within(memory.free, _SHARE_OF_A_HOST if memory.is_host else _SHARE_OF_A_DEVICE)
    if memory.default_cache is not None:
        blocks = min(blocks, max(needed, memory.default_cache // demand.block_bytes))
    if wishes.insists_on_context and blocks < needed:
        # The user's wish counts for more than the margin.
        return min(needed, demand.blocks_within(memory.free))
    return blocks


def report_lowered_context(wanted: int, context: int, size_option: str) -> None:
    """Warns if `context` is less than the one that was wanted."""
    if context < wanted:
        logger.warning(
            "The context is lowered from %d tokens to %d, because the cache holds no more. "
            "For a longer one, free some memory or raise `%s`.",
            wanted,
            context,
            size_option,
        )


def activation_width(config: Any, ranks: int) -> int:
    """Returns the most values that a layer computes for a token, from transformers' config of the model."""
    if getattr(config, "is_heterogeneous", False):
        return max(activation_width(layer, ranks) for layer in config.per_layer_config)

    def field(name: str) -> int:
        value = getattr(config, name, None) or 0
        # Some models have a size for each layer.
        return int(max(value) if isinstance(value, list | tuple) else value)

    hidden, heads = field("hidden_size"), field("num_attention_heads")
    inner = field("intermediate_size") or 4 * hidden
    head_size = field("kv_lora_rank") + field("qk_rope_head_dim") or field("head_dim")
    attention = (heads + 2 * (field("num_key_value_heads") or heads)) * head_size or 3 * hidden
    if field("kv_lora_rank"):
        attention = heads * head_size
    expert = max(2 * (field("moe_intermediate_size") or inner) // ranks, hidden)
    return max(hidden, 2 * inner // ranks, attention // ranks, field("num_experts_per_tok") * expert)


def _amount(count: int) -> str:
    return f"{count / 2**30:.2f} GiB" if count >= 2**30 else f"{max(count, 0) / 2**20:.1f} MiB"
