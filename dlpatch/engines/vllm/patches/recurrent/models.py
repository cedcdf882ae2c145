"""Gives vLLM other definitions of the hybrid models whose own need a GPU."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from dlpatch.engines.vllm.pack import CACHE_GROUPS, RECURRENT_STATE, pack

_OWN = "dlpatch.engines.vllm.models.hybrids"
_DEFINITIONS = {
    "zaya:ZayaForCausalLM": ["ZayaForCausalLM"],
    "inkling:InklingForCausalLM": ["InklingForCausalLM", "InklingForConditionalGeneration"],
    "inkling2:Inkling2ForCausalLM": ["Inkling2ForConditionalGeneration"],
    "glm5_next:Glm5NextForCausalLM": ["Glm5NextForCausalLM", "Glm5NextForConditionalGeneration"],
    "qwen4:Qwen4ForCausalLM": [
        "Qwen4ExpForCausalLM",
        "Qwen4ExpForConditionalGeneration",
        "Qwen4MoeForConditionalGeneration",
    ],
}

for _definition, _architectures in _DEFINITIONS.items():
    _module = _definition.partition(":")[0]
    _feature = pack.feature(f"dlpatch's definition of {_module}", code=[f"{_OWN}.{_module}"])
    for _architecture in _architectures:
        pack.model(
            _architecture,
            f"{_OWN}.{_definition}",
            versions=CACHE_GROUPS,
            feature=_feature,
            reason="vLLM's definition of this model is made of CUDA and Triton kernels throughout.",
            remove_when="vLLM has a definition of it that is made of its common layers.",
        )

pack.model(
    "KimiLinearForCausalLM",
    "vllm.models.kimi_k3.xpu.linear:KimiLinearForCausalLM",
    versions=">=0.36",
    reason="vLLM gives other platforms its definition for NVIDIA, whose latent attention is its own kernels.",
    remove_when="vLLM gives them the definition that is made of its common layers.",
)


@pack.wrap(
    "vllm.models.kimi_k3.xpu.linear:KimiMoE.__init__",
    versions=">=0.36",
    feature=RECURRENT_STATE,
    reason="With several ranks, it pads narrow experts for its own kernels, and no tensor fills the padding.",
    remove_when="Only the kernels that need it ask for the padding.",
)
def unpadded_kimi_experts(
    original: Callable[..., None], self: Any, config: Any, *args: Any, **kwargs: Any
) -> None:
    config.min_moe_intermediate_per_partition = 0
    original(self, config, *args, **kwargs)
