"""The caches of a model with int8 layers.

SGLang's pool has one dtype and width for all layers. So it gets no width, and each layer has its own caches.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING

from sglang.srt.runtime_context import get_parallel
from torch import Tensor

from dlpatch.engines.shared.context import Context
from dlpatch.engines.shared.layers.attention import CacheRow, allocate, token_bytes
from dlpatch.engines.shared.layers.int8_cache import give_scales, scales_of
from dlpatch.engines.shared.overrides import overridden

if TYPE_CHECKING:
    from sglang.srt.configs.model_config import ModelConfig
    from sglang.srt.layers.radix_attention import RadixAttention
    from sglang.srt.model_executor.model_runner import ModelRunner

__all__ = ["own_caches", "own_token_bytes", "plan_int8_cache", "without_pool"]

_NO_WIDTH = {"get_num_kv_heads": lambda *ranks: 0, "kv_lora_rank": 0, "qk_rope_head_dim": 0}


def plan_int8_cache(runner: ModelRunner, layers: Sequence[RadixAttention]) -> bool:
    """Gives the layers the checkpoint's scales. Says whether any has an int8 cache."""
    if load := vars(runner.model).get("dlpatch_quantised_load"):
        ranks = get_parallel()
        numbered = [(layer.layer_id, layer) for layer in layers]
        give_scales(load.checkpoint.cache.layers, numbered, ranks.attn_tp_rank, ranks.attn_tp_size)
    if not any(map(scales_of, layers)):
        return False
    vars(runner.model_config)["dlpatch_token_bytes"] = sum(_token_bytes(runner, layer) for layer in layers)
    return True


def _token_bytes(runner: ModelRunner, layer: RadixAttention) -> int:
    itemsize = runner.dtype.itemsize
    stored = 1 if scales_of(layer) else itemsize
    if runner.use_mla_backend:
        return int(layer.v_head_dim * stored + (layer.qk_head_dim - layer.v_head_dim) * itemsize)
    return int(2 * layer.tp_k_head_num * max(layer.qk_head_dim, layer.v_head_dim) * stored)


def own_token_bytes(config: ModelConfig) -> int:
    """Returns what a token takes in the layers' own caches. That is 0 if they use SGLang's pool."""
    return int(vars(config).get("dlpatch_token_bytes", 0))


@contextmanager
def without_pool(config: ModelConfig) -> Iterator[None]:
    """A pool that is built in this block takes no memory, if the layers have their own caches."""
    with ExitStack() as stack:
        for name, value in _NO_WIDTH.items() if own_token_bytes(config) else ():
            stack.enter_context(overridden(config, name, value))
        yield


def own_caches(runner: ModelRunner, rows: Iterable[CacheRow], context: Context) -> list[Tensor]:
    """Returns new caches for one layer, or none if it uses SGLang's pool."""
    if not own_token_bytes(runner.model_config):
        return []
    pool, block_size = runner.token_to_kv_pool, runner.page_size
    # The first page is for padding.
    blocks = -(-pool.size // block_size) + 1
    pool.mem_usage += blocks * block_size * token_bytes(rows) / 2**30
    return list(allocate(rows, blocks, block_size, context))
