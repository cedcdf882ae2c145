"""Builds DeepSeek-V4 from the decoder that vLLM has for processors, with our layers in it."""

from __future__ import annotations

from typing import Any

from dlpatch.engines.vllm.pack import DEEPSEEK_V4, pack

_OURS = "dlpatch.engines.vllm.models.deepseek_v4"
_MODEL = "vllm.models.deepseek_v4.cpu.model"
_VERSIONS = ">=0.36"
_UNTIL = "vLLM builds this model from layers that a platform can serve."

for _architecture, _class in {
    "DeepseekV4ForCausalLM": "DeepseekV4ForCausalLM",
    "DeepSeekV4MTPModel": "DeepSeekV4MTP",
}.items():
    pack.model(
        _architecture,
        f"{_OURS}.model:{_class}",
        versions=_VERSIONS,
        reason="For an unknown platform, vLLM chooses its model for NVIDIA's libraries.",
        remove_when=_UNTIL,
    )


@pack.wrap(
    f"{_MODEL}:DeepseekV4DecoderLayer.__init__",
    versions=_VERSIONS,
    feature=DEEPSEEK_V4,
    reason="Its hyper-connections are kernels for bfloat16 on CUDA or on x86.",
    remove_when=_UNTIL,
)
def hyper_connections(original: Any, self: Any, *args: Any, **kwargs: Any) -> None:
    from dlpatch.engines.vllm.models.deepseek_v4.parts import HyperRead, HyperWrite

    original(self, *args, **kwargs)
    self.mhc_pre, self.mhc_post = HyperRead(), HyperWrite()
    self.mhc_fused_post_pre, self.use_fused_mhc = None, False


@pack.wrap(
    f"{_MODEL}:DeepseekV4Model.__init__",
    versions=_VERSIONS,
    feature=DEEPSEEK_V4,
    reason="The layer that joins its streams has no code in plain torch.",
    remove_when=_UNTIL,
)
def hyper_head(original: Any, self: Any, *args: Any, **kwargs: Any) -> None:
    from dlpatch.engines.vllm.models.deepseek_v4.parts import HyperHead

    original(self, *args, **kwargs)
    self.hc_head_op = HyperHead()


@pack.replace(
    f"{_MODEL}:DeepseekV4CPUAttention",
    versions=_VERSIONS,
    feature=DEEPSEEK_V4,
    reason="It keeps its caches in FP8, for the compiled kernels of vLLM's own build for x86.",
    remove_when=_UNTIL,
)
def compressed_attention(*args: Any, **kwargs: Any) -> Any:
    from dlpatch.engines.vllm.models.deepseek_v4.attention import Attention

    return Attention(*args, **kwargs)
