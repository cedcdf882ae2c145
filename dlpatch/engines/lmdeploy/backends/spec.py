"""The backend from lmdeploy 0.18 on, where a layer describes its op by a spec."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from lmdeploy.pytorch.backends.default.cache import DefaultCacheBackend
from lmdeploy.pytorch.engine.cache_engine.layout import ContiguousBlockCacheLayout

from dlpatch.engines.lmdeploy.platform import Backend, implementation

__all__ = ["SpecBackend"]

# Fields of specs whose names differ from the builders' parameters.
_PARAMETERS = {"output_dtype": "dtype", "top_k_group": "topk_group"}
_PAGED_PARAMETERS = {"head_dim": "head_size", "v_head_dim": "v_head_size"}


class ContiguousCaches(DefaultCacheBackend):
    @classmethod
    def build_block_layout(cls, tensor_specs: Iterable[Any], num_layers: int) -> Any:
        return ContiguousBlockCacheLayout(tuple(tensor_specs), num_layers=num_layers)


class SpecBackend(Backend):
    @classmethod
    def build_op(cls, spec: Any, *, enable_deterministic: bool = False) -> Any:
        op = type(spec).__name__.removesuffix("BuildSpec")
        build = implementation(op)
        if build is None:
            return super().build_op(spec, enable_deterministic=enable_deterministic)
        names = _PAGED_PARAMETERS if op == "PagedAttention" else _PARAMETERS
        return build(**{names.get(field, field): value for field, value in vars(spec).items()})

    @classmethod
    def get_cache_backend(cls) -> type:
        return ContiguousCaches
