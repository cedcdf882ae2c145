"""Shows a connector the caches in the shape that vLLM promises: [blocks, heads, tokens, values].

vLLM keeps a layer's keys and values in one tensor. The kernels keep a tensor for each, so each one after a
layer's first appears as a further layer. Every tensor that a connector gets is a view of the real cache.
"""

from __future__ import annotations

from copy import copy
from dataclasses import replace
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from torch import Tensor
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1, KVConnectorRole

from dlpatch.engines.shared import active
from dlpatch.engines.shared.layers.attention import token_bytes
from dlpatch.engines.vllm.groups.specs import PagedSpec, is_recurrent, kernel_block_size
from dlpatch.engines.vllm.runner.caches import layers_with_cache
from dlpatch.engines.vllm.support import SUPPORT
from dlpatch.kernels.state import as_stored

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.forward_context import ForwardContext
    from vllm.v1.kv_cache_interface import KVCacheConfig

__all__ = ["OnViews"]


class OnViews(KVConnectorBase_V1):
    """Goes before a connector's class. It calls the hooks of all layers around a step, so graphs stay on."""

    def __init__(
        self, vllm_config: VllmConfig, role: KVConnectorRole, kv_cache_config: KVCacheConfig
    ) -> None:
        #: The real layer and the number of its cache, by the name that the connector knows.
        self._dlpatch_caches: dict[str, tuple[str, int]] = {}
        self._dlpatch_views: dict[str, Tensor] = {}
        #: What `save_kv_layer` gets in this step. It is empty in one without a forward pass.
        self._dlpatch_step: dict[str, Any] = {}
        if role is KVConnectorRole.WORKER:
            kv_cache_config = self._dlpatch_split(vllm_config, kv_cache_config)
        super().__init__(vllm_config=vllm_config, role=role, kv_cache_config=kv_cache_config)

    def register_kv_caches(self, kv_caches: dict[str, Tensor]) -> None:
        layers = layers_with_cache(self._vllm_config)
        self._dlpatch_views = {
            name: _by_head(layers[layer].kv_cache[index])
            for name, (layer, index) in self._dlpatch_caches.items()
        }
        super().register_kv_caches(dict(self._dlpatch_views))

    def start_load_kv(self, forward_context: ForwardContext, **kwargs: Any) -> None:
        given = kwargs.get("attn_metadata") or {}
        step = {name: given[layer] for name, (layer, _) in self._dlpatch_caches.items() if layer in given}
        context = copy(forward_context)
        context.no_compile_layers = {
            name: SimpleNamespace(kv_cache=view, layer_name=name)
            for name, view in self._dlpatch_views.items()
        }
        if given:
            # Some drafters describe their own steps, but their layers must be saved too.
            step = dict.fromkeys(self._dlpatch_views, next(iter(given.values()))) | step
            context.attn_metadata = kwargs["attn_metadata"] = step
        super().start_load_kv(context, **kwargs)
        self._dlpatch_step = step
        for name in step:
            self.wait_for_layer_load(name)

    def wait_for_save(self) -> None:
        step, self._dlpatch_step = self._dlpatch_step, {}
        for name, metadata in step.items():
            self.save_kv_layer(name, self._dlpatch_views[name], metadata)
        super().wait_for_save()

    def _dlpatch_split(self, config: VllmConfig, planned: KVCacheConfig) -> KVCacheConfig:
        layers, groups = layers_with_cache(config), []
        kernel_block = kernel_block_size(planned.kv_cache_groups, active.context().limits)
        for group in planned.kv_cache_groups:
            if is_recurrent(group) or group.block_size != kernel_block:
                SUPPORT.refuse(
                    f"{type(self).__name__} with recurrent states, or with blocks of several sizes",
                    "Choose OffloadingConnector or DlpatchConnector.",
                )
            specs = {}
            for layer, spec in (each for each in group.kv_cache_specs.items() if each[0] in layers):
                assert isinstance(spec, PagedSpec)
                for index, row in enumerate(layers[layer].dlpatch_cache_rows):
                    if not (size := token_bytes([row])):
                        continue
                    name = f"{layer}.cache_{index}" if index else layer
                    self._dlpatch_caches[name] = layer, index
                    shape = {"num_kv_heads": row.heads, "head_size": row.size, "dtype": row.dtype}
                    sizes: dict[str, Any] = {"state_content_bytes": size // row.heads, "token_bytes": (size,)}
                    specs[name] = replace(spec, **sizes, **shape)
            groups.append(replace(group, kv_cache_specs=specs))
        split: KVCacheConfig = copy(planned)
        split.kv_cache_groups = groups
        return split


def _by_head(cache: Tensor) -> Tensor:
    """In a tiled layout, the tiles stand where the heads would."""
    stored = as_stored(cache, active.context().limits.cache_layout)
    return cache.transpose(1, 2) if stored is cache else stored
