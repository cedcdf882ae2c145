"""What single model families need beyond the backend."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from dlpatch.engines.lmdeploy.pack import pack
from dlpatch.engines.lmdeploy.support import SUPPORT
from dlpatch.engines.shared import active

_BUILD_MODEL = "lmdeploy.pytorch.engine.model_agent:BaseModelAgent.build_model"


@pack.model_registry("lmdeploy.pytorch.models.module_map:CUSTOM_MODULE_MAP")
def register_model(registry: dict[str, str], architecture: str, implementation: str) -> Callable[[], None]:
    before = registry.get(architecture)
    registry[architecture] = implementation.replace(":", ".")

    def undo() -> None:
        if before is None:
            registry.pop(architecture, None)
        else:
            registry[architecture] = before

    return undo


@pack.replace(
    "lmdeploy.pytorch.configurations.utils:flash_mla_available",
    reason="DeepSeek's config asks CUDA whether the GPU can run FlashMLA.",
    remove_when="It asks only on CUDA.",
)
def no_flash_mla() -> bool:
    return False


@pack.wrap(
    "lmdeploy.pytorch.models.deepseek_v2:MoEGate.__init__",
    reason="For DeepSeek-V2's group_limited_greedy, lmdeploy sets the logits of barred groups to 0 before "
    "the softmax, which changes every weight and can choose a barred expert. The model bars them after it.",
    remove_when="lmdeploy's routing equals transformers'.",
)
def route_within_groups(original: Callable[..., None], self: Any, *args: Any, **kwargs: Any) -> None:
    from dlpatch.engines.lmdeploy.layers.moe import Router

    original(self, *args, **kwargs)
    if self.topk_method == "group_limited_greedy":
        self.topk_method = "greedy"
        self.softmax_topk.impl = Router(top_k=self.top_k, groups=self.n_group, top_groups=self.topk_group)


@pack.wrap(
    "lmdeploy.pytorch.models.qwen2_vl:VisionMlp.__init__",
    reason="lmdeploy runs Qwen2-VL's tower with GELU, though the model was trained with quick GELU.",
    remove_when="It takes the config's activation.",
)
def vision_activation(
    original: Callable[..., None], self: Any, config: Any, *args: Any, **kwargs: Any
) -> None:
    from transformers.activations import ACT2FN

    original(self, config, *args, **kwargs)
    self.act = ACT2FN[config.hidden_act]


@pack.wrap(
    "lmdeploy.vl.engine:_resolve_mm_feature_dtype",
    versions=">=0.14",
    reason="It looks the dtype of image features up in a table without float32.",
    remove_when="lmdeploy accepts dtype='float32'.",
)
def float32_images(original: Callable[[Any, Any], Any], hf_config: Any, backend_config: Any) -> Any:
    import torch

    is_float32 = getattr(backend_config, "dtype", None) == "float32"
    return torch.float32 if is_float32 else original(hf_config, backend_config)


@pack.wrap(
    _BUILD_MODEL,
    reason="lmdeploy takes every AWQ checkpoint for the common kind, and would run others on unset weights.",
    remove_when="lmdeploy checks the AWQ variant.",
)
def refuse_awq_variants(original: Callable[[Any], None], self: Any) -> None:
    from dlpatch.engines.shared.layers.quantised import awq_lacks

    quantisation = getattr(self.model_config.hf_config, "quantization_config", None) or {}
    if quantisation.get("quant_method") == "awq" and (op := awq_lacks({"bits": 4} | quantisation)):
        SUPPORT.refuse_op(op)
    original(self)


@pack.wrap(
    _BUILD_MODEL,
    enabled=lambda: active.context().limits.vision_head_size is not None,
    reason="The vendor's vision attention takes one head size. Off, the weights keep their shapes.",
    remove_when="The kernels take heads of 80.",
)
def pad_vision_heads(original: Callable[[Any], None], self: Any) -> None:
    from dlpatch.engines.lmdeploy.layers.vision import pad_towers

    original(self)
    with self.all_context():
        pad_towers(self.patched_model, active.context().limits.vision_head_size or 128)
