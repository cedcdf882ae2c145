"""Mends models whose results differ from transformers'."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from dlpatch.engines.lmdeploy.pack import pack
from dlpatch.engines.shared import active


@pack.wrap(
    "lmdeploy.pytorch.models.deepseek_v2:MoEGate.__init__",
    reason="For DeepSeek-V2's group_limited_greedy, lmdeploy sets the logits of excluded groups to 0 "
    "before the softmax. That changes every weight, and can choose an excluded expert.",
    remove_when="lmdeploy's routing equals transformers'.",
)
def route_within_groups(original: Callable[..., None], self: Any, *args: Any, **kwargs: Any) -> None:
    from dlpatch.engines.lmdeploy.layers.moe import Router

    original(self, *args, **kwargs)
    if self.topk_method == "group_limited_greedy":
        self.topk_method = "greedy"
        self.softmax_topk.impl = Router(
            active.context(), top_k=self.top_k, groups=self.n_group, top_groups=self.topk_group
        )


@pack.wrap(
    "lmdeploy.pytorch.models.qwen2_vl:VisionMlp.__init__",
    reason="lmdeploy runs Qwen2-VL's tower with GELU, though the model was trained with quick GELU.",
    remove_when="The tower takes the activation from its config.",
)
def vision_activation(
    original: Callable[..., None], self: Any, config: Any, *args: Any, **kwargs: Any
) -> None:
    from transformers.activations import ACT2FN

    original(self, config, *args, **kwargs)
    self.act = ACT2FN[config.hidden_act]
