"""The models with an indexer that vLLM has written for CUDA alone."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from dlpatch.engines.vllm.pack import CACHE_GROUPS, pack
from dlpatch.engines.vllm.support import SUPPORT

if TYPE_CHECKING:
    from torch import Tensor
    from vllm.config.model import ModelConfig
    from vllm.model_executor.models.registry import _ModelRegistry

#: By the start of an architecture's name.
_MISSING_OPS = {
    "MiniMaxM3Sparse": "sparse attention over blocks of keys that an indexer chooses for each head",
}
_HY_V4 = pack.feature("HY V4", entries=["vllm.models.hy_v4.nvidia.model"])


@pack.wrap(
    "vllm.model_executor.models.registry:_ModelRegistry.inspect_model_cls",
    versions=CACHE_GROUPS,
    reason="Some models fail in CUDA's kernels before the binder can name the op that they lack.",
    remove_when="dlpatch has those ops.",
)
def refuse_missing_sparse_ops(
    original: Callable[..., Any], self: _ModelRegistry, architectures: Any, model_config: ModelConfig
) -> Any:
    for start, op in _MISSING_OPS.items():
        if any(name.startswith(start) for name in model_config.architectures):
            SUPPORT.refuse_op(op)
    return original(self, architectures, model_config)


@pack.wrap(
    "vllm.config.speculative:SpeculativeConfig.hf_config_override",
    versions=CACHE_GROUPS,
    reason="vLLM's drafter for dots3.note reads vLLM's own config, and imports CUDA's attention kernels.",
    remove_when="That drafter is made of vLLM's common layers.",
)
def refuse_dots3_drafter(original: Callable[..., Any], hf_config: Any, *args: Any, **kwargs: Any) -> Any:
    if hf_config.model_type.startswith("dots3_note"):
        SUPPORT.refuse("the MTP layer of dots3.note", "Leave out `speculative_config`.")
    return original(hf_config, *args, **kwargs)


@pack.replace(
    "vllm.models.hy_v4.common.mrope:apply_mrope",
    versions=">=0.36",
    feature=_HY_V4,
    reason="It rotates with a CUDA kernel.",
    remove_when="It calls the rotary layer.",
)
def hy_v4_rotation(rotary_emb: Any, positions: Tensor, query: Tensor, key: Tensor) -> tuple[Tensor, Tensor]:
    rotated_query, rotated_key = rotary_emb(positions, query, key)
    return query.copy_(rotated_query), rotated_key


pack.model(
    "HYV4VLForConditionalGeneration",
    "vllm.models.hy_v4.common.vl_model:HYV4VLForConditionalGeneration",
    versions=">=0.36",
    reason="On other devices than GPUs, vLLM has a class in its place that only raises an error.",
    remove_when="vLLM uses this class on any device.",
)

pack.model(
    "Dots3NoteForCausalLM",
    "dlpatch.engines.vllm.models.dots3:Dots3NoteForCausalLM",
    versions=CACHE_GROUPS,
    reason="vLLM's class does not import without CUDA's attention kernels. This one takes text alone.",
    remove_when="vLLM's class is made of its common layers.",
)
