"""The routers that a model computes in plain torch, without asking the backend."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from torch import Tensor

from dlpatch.engines.lmdeploy.layers.linear import Linear
from dlpatch.engines.lmdeploy.layers.moe import Router
from dlpatch.engines.shared.layers.binder import Layer

if TYPE_CHECKING:
    from lmdeploy.pytorch.models.gpt_oss import GptOssTopKRouter

__all__ = ["bind_gpt_oss", "bind_qwen3_5"]


def _routing(layer: Layer, bias: Tensor | None) -> Callable[[Tensor], tuple[Tensor, Tensor]]:
    """Both models weigh the chosen experts by a softmax over just those."""
    module = layer.module
    project = Linear(layer.context, module.hidden_dim, module.num_experts)
    router = Router(layer.context, top_k=module.top_k, renormalize=True)
    return lambda x: router.forward(project.forward(x.flatten(0, -2), module.weight, bias))


def bind_gpt_oss(layer: Layer) -> None:
    module: GptOssTopKRouter = layer.module
    layer.module.forward = _routing(layer, module.bias)


def bind_qwen3_5(layer: Layer) -> None:
    route = _routing(layer, None)
    # The first result would be the scores of all experts, which no caller reads.
    layer.module.forward = lambda hidden_states: (None, *route(hidden_states))
