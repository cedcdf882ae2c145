"""Patches that only one family of hybrid models needs."""

from __future__ import annotations

from collections.abc import Callable
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from dlpatch.engines.sglang import compat
from dlpatch.engines.sglang.pack import models_calling, models_of, pack

if TYPE_CHECKING:
    from sglang.srt.model_executor.forward_batch_info import ForwardBatch
    from torch import Tensor

_RELEASES = compat.RECURRENT_RELEASES
_CLAMPED = "sglang.kernels.ops.activation.silu_and_mul_clamp:silu_and_mul_clamp"
_TWO_BUDGETS = "It allows only the two budgets of the indexer that SGLang's kernel has."
_ANY_BUDGET = "SGLang checks the budget only for its own kernel."
_HAS_TORCH = "SGLang has plain torch for it on an out-of-tree platform."

# The bindings take the place of this code.
for _module, _target in (
    ("glm5_next", "models.glm5_next:Glm5NextDecoderLayer._hc_pre"),
    ("inkling", "models.inkling_common.attn:InklingAttention.forward"),
    ("inkling", "models.inkling_common.moe:InklingMoE.forward"),
    ("inkling", "models.inkling_common.sconv:ShortConvolution.forward"),
    ("qwen4_exp", "models.qwen4_exp:Qwen4ExpAttentionDecoderLayer._compute_qsa_topk_indices"),
    ("qwen4_exp", "models.qwen4_exp:Qwen4ExpNGramEmbedding.compute_ngram_ids"),
    ("qwen4_exp", "models.qwen4_exp:Qwen4ExpPLELayer._short_conv"),
):
    pack.watch(f"sglang.srt.{_target}", versions=_RELEASES, feature=models_of(_module))


@pack.replace(
    _CLAMPED,
    versions=_RELEASES,
    feature=models_calling(_CLAMPED),
    reason="It is a CUDA kernel.",
    remove_when=_HAS_TORCH,
)
def clamped_activation(input: Tensor, output: Tensor, swiglu_limit: float) -> None:
    from dlpatch.engines.shared.layers.experts import clamped_swiglu

    gate, up = input.float().chunk(2, -1)
    output.copy_(clamped_swiglu(gate, up, swiglu_limit))


@pack.replace(
    "sglang.srt.models.glm5_next:Glm5NextDecoderLayer.hc_post",
    versions=_RELEASES,
    feature=models_of("glm5_next"),
    reason="It launches a TileLang kernel.",
    remove_when=_HAS_TORCH,
)
def write_streams(
    self: Any, hidden_states: Tensor, residual: Tensor, h_res: Tensor, h_post: Tensor
) -> Tensor:
    streams, dtype = residual.view(*h_post.shape, -1), residual.dtype
    return (h_res.to(dtype).mT @ streams + h_post[..., None].to(dtype) * hidden_states[:, None]).flatten(1)


@pack.replace(
    "sglang.srt.models.glm5_next:is_cross_layer_mhc_fusion_enabled",
    versions=_RELEASES,
    feature=models_of("glm5_next"),
    independent="It only chooses a kernel.",
    reason="The kernel that fuses two steps of the residual streams is TileLang's.",
    remove_when=_HAS_TORCH,
)
def unfused_streams() -> bool:
    return False


@pack.wrap(
    "sglang.srt.configs.glm5_next:Glm5NextTextConfig.__init__",
    versions=_RELEASES,
    feature=models_of("glm5_next"),
    reason="It needs fields that transformers does not write. Without them it builds another model.",
    remove_when="SGLang reads GLM-5.3's config with transformers' class.",
)
def glm5_next_config(original: Callable[..., None], self: Any, *args: Any, **kwargs: Any) -> None:
    if "mlp_layer_types" in kwargs:
        dense = kwargs["mlp_layer_types"].count("dense")
        kwargs = {"first_k_dense_replace": dense, "index_kpool_compress": True, "mhc": True} | kwargs
    original(self, *args, **kwargs)


@pack.wrap(
    "sglang.srt.configs.inkling:InklingModelConfig.__init__",
    versions=_RELEASES,
    feature=models_of("inkling"),
    reason="It reads only the publisher's fields, and transformers writes others.",
    remove_when="SGLang reads Inkling's config with transformers' class.",
)
def inkling_config(original: Callable[..., None], self: Any, **kwargs: Any) -> None:
    if "mlp_layer_types" in kwargs and "dense_intermediate_size" not in kwargs:
        kwargs |= {
            "dense_intermediate_size": kwargs["intermediate_size"],
            "intermediate_size": kwargs["moe_intermediate_size"],
            "dense_mlp_idx": kwargs["mlp_layer_types"].count("dense"),
            "sconv_kernel_size": kwargs["conv_kernel_size"],
            **dict.fromkeys(["use_sconv", "use_gate_bias", "use_global_scale", "use_embed_norm"], True),
        }
    original(self, **kwargs)


@pack.replace(
    "sglang.srt.models.qwen4_exp:_prepare_ple_batch",
    versions=_RELEASES,
    feature=models_of("qwen4_exp"),
    reason="It reads the last tokens from a pool of SGLang's own, by the metadata of SGLang's own backend.",
    remove_when="A platform can bring the backend for recurrent layers.",
)
def ngram_step(
    input_ids: Tensor, forward_batch: ForwardBatch, *, ngram_size: Any, ngram_eos_token_id: Any
) -> Any:
    import torch

    # Without a context, SGLang keeps none either.
    return SimpleNamespace(
        input_ids=input_ids,
        ngram_context=None,
        mode=forward_batch.forward_mode,
        processed_tokens=len(input_ids),
        physical_tokens=len(input_ids),
        valid_tokens=torch.ones_like(input_ids, dtype=torch.bool),
        use_decode_fast_path=False,
    )


@pack.replace(
    "sglang.srt.layers.attention.qsa.qsa_indexer:QSAIndexer._validate_config",
    versions=_RELEASES,
    feature=models_of("qwen4_exp"),
    independent="The binding checks what the ops need.",
    reason=_TWO_BUDGETS,
    remove_when=_ANY_BUDGET,
)
def any_budget_in_indexer(config: Any) -> None:
    return None


@pack.build(
    "sglang.srt.layers.attention.qsa.config:_COMPRESSED_BLOCK_TOPK",
    versions=_RELEASES,
    feature=models_of("qwen4_exp"),
    reason=_TWO_BUDGETS,
    remove_when=_ANY_BUDGET,
)
def any_budget_in_config(original: Any) -> range:
    return range(1, 1 << 31)


@pack.wrap(
    "sglang.srt.arg_groups.model_hook:handle_model_specific_adjustments",
    versions=_RELEASES,
    order=-1,
    reason="For Qwen4, SGLang sets the page size of its own kernels, whatever the vendor needs.",
    remove_when="SGLang leaves the page size to an out-of-tree platform.",
)
def keep_page_size(original: Callable[[Any], None], server_args: Any) -> None:
    from sglang.srt.arg_groups.model_override_base import resolving_view
    from sglang.srt.arg_groups.overrides import declare_resolution

    page_size = resolving_view(server_args).page_size
    original(server_args)
    declare_resolution(server_args, "dlpatch", page_size=page_size)
