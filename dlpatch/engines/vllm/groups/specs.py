"""Tells vLLM what each bound layer keeps, and gives it the groups that `plan` chooses."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from vllm.model_executor.layers.attention.attention import Attention
from vllm.v1.attention.backends.registry import MambaAttentionBackendEnum
from vllm.v1.core.kv_cache_config_builder import KVCacheConfigBuilder
from vllm.v1.core.single_type_kv_cache_manager import (
    ChunkedLocalAttentionManager,
    FullAttentionManager,
    MambaManager,
    SlidingWindowManager,
)
from vllm.v1.kv_cache_interface import (
    AttentionSpec,
    KVCacheConfig,
    KVCacheGroup,
    KVCacheLayerConfig,
    KVCacheSpec,
    KVCacheTensor,
    MambaSpec,
    ManagerConfig,
)

from dlpatch.engines.shared.layers.attention import token_bytes
from dlpatch.engines.shared.layers.recurrent import StateRow, slot_bytes
from dlpatch.engines.vllm.groups.plan import Kind, block_bytes, plan_groups
from dlpatch.engines.vllm.runner.caches import layers_with_cache
from dlpatch.kernels.limits import Limits

if TYPE_CHECKING:
    from vllm.config import VllmConfig

__all__ = [
    "Builder",
    "bytes_of_a_block",
    "is_recurrent",
    "keeps_all_tokens",
    "kernel_block_size",
    "layer_configs",
]

_LOCAL_MANAGERS = (SlidingWindowManager, ChunkedLocalAttentionManager)


@dataclass(frozen=True, kw_only=True)
class PagedSpec(AttentionSpec):
    #: What a token takes in each of the layer's caches. The planning process has no layers to ask.
    token_bytes: tuple[int, ...]
    #: What the kernels' block must divide, or 0. Nodes that plan other groups must still agree on it.
    shared_block: int = 0


def layer_configs(config: VllmConfig) -> dict[str, KVCacheLayerConfig]:
    """Describes the caches and states of this rank's layers as the kernels keep them."""
    return {
        name: replace(_layer_config(layer, config), is_draft=layer.is_draft_layer)
        for name, layer in layers_with_cache(config).items()
    }


def _layer_config(layer: Any, config: VllmConfig) -> KVCacheLayerConfig:
    cache = config.cache_config
    if states := vars(layer).get("dlpatch_states"):
        shapes, dtypes = tuple(row.shape for row in states), tuple(row.dtype for row in states)
        # For this type, vLLM sets up no kernels of its own.
        kind = MambaAttentionBackendEnum.SHORT_CONV
        return MambaManager.layer_config(
            MambaSpec(block_size=cache.block_size, shapes=shapes, dtypes=dtypes, mamba_type=kind),
            enable_prefix_caching=cache.enable_prefix_caching,
            num_speculative_blocks=config.num_speculative_tokens,
        )
    rows = layer.dlpatch_cache_rows
    spec = PagedSpec(
        block_size=cache.block_size,
        num_kv_heads=1,
        head_size=sum(row.heads * row.size for row in rows),
        head_size_v=0,
        dtype=config.model_config.dtype,
        state_content_bytes=token_bytes(rows),
        token_bytes=tuple(token_bytes([row]) for row in rows),
        shared_block=cache.block_size if config.kv_transfer_config else 0,
    )
    # The op's window decides which blocks may be freed. Some of vLLM's models give the layer another.
    layer.sliding_window = window = vars(layer).get("dlpatch_window")
    if not isinstance(layer, Attention) and window:
        return SlidingWindowManager.layer_config(spec, sliding_window=window)
    if not isinstance(layer, Attention):
        return FullAttentionManager.layer_config(spec)
    return replace(layer.get_kv_cache_config(config), spec=spec)


def is_recurrent(group: KVCacheGroup) -> bool:
    return issubclass(group.manager_cls, MambaManager)


def keeps_all_tokens(group: KVCacheGroup) -> bool:
    return issubclass(group.manager_cls, FullAttentionManager)


def kernel_block_size(groups: list[KVCacheGroup], limits: Limits) -> int:
    """Returns the tokens in a block as the kernels see it. A group's own block may be several of those."""
    paged = [group for group in groups if not is_recurrent(group)]
    specs = [spec for group in paged for spec in group.kv_cache_specs.values() if isinstance(spec, PagedSpec)]
    sizes = [*(group.block_size for group in paged), *(spec.shared_block for spec in specs)]
    common = math.gcd(*sizes) or limits.block_size(16)
    return next(size for size in (limits.block_size(common), *limits.block_sizes) if common % size == 0)


def _sizes(spec: KVCacheSpec) -> tuple[int, ...]:
    if isinstance(spec, PagedSpec):
        return spec.token_bytes
    assert isinstance(spec, MambaSpec)
    return tuple(slot_bytes([StateRow(*row)]) for row in zip(spec.shapes, spec.dtypes, strict=True))


def bytes_of_a_block(groups: list[KVCacheGroup]) -> int:
    return block_bytes(
        [
            size * (1 if is_recurrent(group) else group.block_size)
            for spec in group.kv_cache_specs.values()
            for size in _sizes(spec)
        ]
        for group in groups
    )


class Builder(KVCacheConfigBuilder):
    """vLLM's own plan needs caches whose blocks may lie apart, and the kernels take only contiguous ones."""

    def get_kv_cache_groups(
        self, vllm_config: VllmConfig, layer_configs: dict[str, KVCacheLayerConfig]
    ) -> list[KVCacheGroup]:
        layers = _by_manager(layer_configs, vllm_config.scheduler_config.disable_hybrid_kv_cache_manager)
        if not layers:
            return []
        cache, context = vllm_config.cache_config, vllm_config.model_config.max_model_len
        kinds = [_kind(manager, members, vllm_config) for manager, members in layers.items()]
        block_size = next(iter(layer_configs.values())).spec.block_size
        groups = []
        for manager, kind, share in zip(layers, kinds, plan_groups(kinds, block_size, context), strict=True):
            size = context if kind.slots and not cache.enable_prefix_caching else share.block_size
            for names in share.groups:
                specs = {name: replace(layer_configs[name].spec, block_size=size) for name in names}
                members = {
                    name: replace(layer_configs[name], manager_config=manager, spec=spec)
                    for name, spec in specs.items()
                }
                groups.append(KVCacheGroup.from_layers(members))
        return sorted(groups, key=lambda group: (is_recurrent(group), not keeps_all_tokens(group)))

    def get_kv_cache_config_from_groups(
        self, vllm_config: VllmConfig, kv_cache_groups: list[KVCacheGroup], num_blocks: int
    ) -> KVCacheConfig:
        # vLLM reads only the size. The worker lays the memory out.
        whole = KVCacheTensor(
            num_blocks * bytes_of_a_block(kv_cache_groups), [], layer_stride=0, block_stride=0
        )
        return KVCacheConfig(num_blocks, [whole] if kv_cache_groups else [], kv_cache_groups)


def _by_manager(
    configs: dict[str, KVCacheLayerConfig], has_one_table: bool | None
) -> dict[ManagerConfig, dict[str, KVCacheSpec]]:
    paged = {each.manager_config for each in configs.values() if isinstance(each.spec, PagedSpec)}
    layers: dict[ManagerConfig, dict[str, KVCacheSpec]] = {}
    for name, each in configs.items():
        manager = each.manager_config
        if has_one_table and len(paged) > 1 and issubclass(each.manager_cls, _LOCAL_MANAGERS):
            manager = FullAttentionManager.config()
        layers.setdefault(manager, {})[name] = each.spec
    return layers


def _kind(manager: ManagerConfig, specs: dict[str, KVCacheSpec], config: VllmConfig) -> Kind:
    sizes, params = {name: _sizes(spec) for name, spec in specs.items()}, manager.params
    if isinstance(params, MambaManager.Params):
        return Kind(sizes, slots=1 + params.enable_prefix_caching + config.num_speculative_tokens)
    return Kind(sizes, params.sliding_window if isinstance(params, SlidingWindowManager.Params) else None)
