"""Puts the attention of any tower on its op. Qwen's and GLM's ask the backend, and the others call torch."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from dlpatch.engines.lmdeploy.layers.attention import VisionAttention
from dlpatch.engines.shared.context import Context
from dlpatch.engines.shared.weights.names import is_in_tower
from dlpatch.kernels import contracts, fallbacks

__all__ = ["bind_towers"]


class _AttentionOnItsOp(TorchFunctionMode):
    def __init__(self, context: Context) -> None:
        super().__init__()
        self._kernel = cache(lambda spec: context.build(contracts.VisionAttention, spec))

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if func is torch.nn.functional.scaled_dot_product_attention:
            if (output := self._attend(*args, **kwargs)) is not None:
                return output
            fallbacks.record_engine_code(
                contracts.VisionAttention.name, "a tower attends with a mask or across"
            )
        return func(*args, **kwargs)

    def _attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Tensor | None:
        """Returns None unless all tokens of each image attend to each other."""
        is_plain = attn_mask is None and not dropout_p and not is_causal
        if not (is_plain and query.dim() == 4 and query.shape == key.shape == value.shape):
            return None
        images, heads, tokens, size = query.shape
        spec = contracts.VisionAttentionSpec(
            dtype=query.dtype, heads=heads, head_dim=size, scale=scale or size**-0.5
        )
        query, key, value = (x.transpose(1, 2).flatten(0, 1) for x in (query, key, value))
        output = self._kernel(spec)(query, key, value, [tokens] * images)
        return output.reshape(images, tokens, heads, size).transpose(1, 2)


def bind_towers(module: nn.Module, context: Context) -> None:
    """Finds the towers below `module` by their names."""
    for name, child in module.named_children():
        if not is_in_tower(name):
            bind_towers(child, context)
        elif not any(isinstance(vars(each).get("impl"), VisionAttention) for each in child.modules()):
            vars(child)["forward"] = _within(_AttentionOnItsOp(context), child.forward)


def _within(mode: TorchFunctionMode, forward: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        with mode:
            return forward(*args, **kwargs)

    return call
