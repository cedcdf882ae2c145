"""Inkling 2. A block's input is an attention over the sums of earlier groups of layers.

Queries and keys are clipped instead of normalised, each query has its own sink, and in the layers without a
window each token has its own weights for the convolutions of keys and values.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from vllm.model_executor.layers.fused_moe import FusedMoEFactory, GateLinear
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding
from vllm.model_executor.models.utils import WeightsMapper, maybe_prefix

from dlpatch.engines.vllm.layers.recurrent.own import History
from dlpatch.engines.vllm.models.hybrids.base import TextModel, WeightedConv, parameter, require_fields
from dlpatch.engines.vllm.models.hybrids.inkling_parts import PREFIXES, AttentionBase, separate_projections
from dlpatch.engines.vllm.support import SUPPORT

if TYPE_CHECKING:
    from vllm.config import VllmConfig

__all__ = ["Inkling2ForCausalLM"]

_EPS = 1e-6
# vLLM's config class reads only the publisher's names, and would take its defaults for transformers'.
_OF_TRANSFORMERS = {
    "moe_intermediate_size": "intermediate_size",
    "conv_kernel_size": "sconv_kernel_size",
    "routed_scaling_factor": "route_scale",
}


def _clipped(x: Tensor, limit: float, scale: Tensor | float = 1.0) -> Any:
    """Scales x, and shortens the vectors that are longer than the limit."""
    wide = x.float() * scale
    return (wide * (limit / (wide.norm(dim=-1, keepdim=True) + _EPS)).clamp(max=1)).to(x.dtype)


def _unit(x: Tensor) -> Tensor:
    wide = x.float()
    return wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + _EPS)


def _blend(query: Tensor, earlier: Sequence[Tensor], latest: Tensor) -> Any:
    """Attends over the groups' sums. Those `earlier` are normalised. Returns [tokens, queries, size]."""
    sums = torch.stack([*earlier, _unit(latest)], 1)
    size = sums.shape[-1]
    return (query.view(-1, size) @ sums.mT * size**-0.5).softmax(-1) @ sums


class StaticConv(WeightedConv):
    def forward(self, x: Tensor, source: Tensor | None = None) -> Any:
        return (x + super().forward(x)) * float(self.weight.shape[-1] + 1) ** -0.5


class DynamicConv(nn.Module):
    """Each token adds its own weights for each head to the static ones. The newest token comes first."""

    def __init__(self, owner: AttentionBase, prefix: str) -> None:
        super().__init__()
        width, channels = owner.config.sconv_kernel_size, owner.kv_heads * owner.size
        self.static_w = parameter(width, channels, dtype=torch.float32, split=1)
        self.weight_proj = parameter(owner.kv_heads * width, owner.config.hidden_size, split=0)
        self.history, self._heads = History(channels, width, prefix), (owner.kv_heads, -1)

    def forward(self, x: Tensor, source: Tensor) -> Any:
        own = functional.linear(source, self.weight_proj).unflatten(-1, self._heads)
        weights = self.static_w.unflatten(-1, self._heads) + own.mT[..., None]
        mixed = (self.history(x).flip(1).unflatten(-1, self._heads) * weights).sum(1).flatten(1)
        return ((x + mixed) * (2 * len(self.static_w) + 1) ** -0.5).to(x.dtype)


class Inkling2Attention(AttentionBase):
    def __init__(self, vllm_config: VllmConfig, is_local: bool, prefix: str) -> None:
        super().__init__(vllm_config, is_local, -0.5, prefix)
        shape = self.kv_heads * self.size, self.config.sconv_kernel_size
        self.k_sconv, self.v_sconv = (
            StaticConv(*shape, name, is_split=True) if is_local else DynamicConv(self, name)
            for name in (f"{prefix}.k_sconv", f"{prefix}.v_sconv")
        )
        self.v_norm = RMSNorm(self.size, eps=self.config.rms_norm_eps, has_weight=False)
        self.q_scale = parameter(self.heads, self.size, dtype=torch.float32, split=0)
        self.rel_scale = parameter(self.heads, self.config.d_rel, dtype=torch.float32, split=0)
        self.gate_attn = self.projection(self.all_heads * self.size, f"{prefix}.gate_attn")
        self.attn_sink_proj = self.projection(self.all_heads, f"{prefix}.attn_sink_proj")

    def forward(self, positions: Tensor, x: Tensor, for_key: Tensor, for_value: Tensor) -> Any:
        by_head, limit = (len(x), -1, self.size), self.config.qk_l2_clip_threshold
        query = _clipped(self.wq_du(x).view(by_head), limit, self.q_scale)
        key = _clipped(self.k_sconv(self.wk_dv(for_key), for_key).view(by_head), limit)
        value = self.v_norm(self.v_sconv(self.wv_dv(for_value), for_value).view(by_head))
        relative = self.wr_du(x).view(len(x), self.heads, -1)
        relative = _clipped(relative, self.config.rel_l2_clip_threshold, self.rel_scale)
        output = self.attend(positions, query, key, value, relative, self.attn_sink_proj(x))
        return self.wo_ud(output * self.gate_attn(x).sigmoid())


class Mixture(nn.Module):
    def __init__(self, vllm_config: VllmConfig, prefix: str) -> None:
        super().__init__()
        config = vllm_config.model_config.hf_text_config
        count, caps = config.n_routed_experts, (config.mlp_gate_softcap, config.mlp_up_softcap)
        if not all(caps):
            SUPPORT.refuse_op("Inkling 2's experts without their soft caps", prefix)
        self.gate = GateLinear(config.hidden_size, count, out_dtype=torch.float32, prefix=f"{prefix}.gate")
        self.gate.e_score_correction_bias = parameter(count, dtype=torch.float32)
        self.experts = FusedMoEFactory(
            num_experts=count,
            top_k=config.num_experts_per_tok,
            hidden_size=config.hidden_size,
            intermediate_size=config.intermediate_size,
            activation="situ",
            activation_situ_beta=caps[0],
            activation_situ_linear_beta=caps[1],
            scoring_func="sigmoid",
            renormalize=True,
            routed_scaling_factor=config.route_scale,
            e_score_correction_bias=self.gate.e_score_correction_bias,
            quant_config=vllm_config.quant_config,
            prefix=f"{prefix}.experts",
        )

    def forward(self, x: Tensor) -> Any:
        return self.experts(x, self.gate(x)[0])


class Layer(nn.Module):
    def __init__(self, vllm_config: VllmConfig, is_local: bool, prefix: str) -> None:
        super().__init__()
        config = vllm_config.model_config.hf_text_config
        self._norms = ["attn_norm"] if is_local else [f"{part}_input_norm" for part in "qkv"]
        for name in (*self._norms, "mlp_norm"):
            self.add_module(name, RMSNorm(config.hidden_size, eps=config.rms_norm_eps))
        self.attn = Inkling2Attention(vllm_config, is_local, f"{prefix}.attn")
        self.mlp = Mixture(vllm_config, f"{prefix}.mlp")
        self.attn_sconv = StaticConv(config.hidden_size, config.sconv_kernel_size, f"{prefix}.attn_sconv")
        self.mlp_sconv = StaticConv(config.hidden_size, config.sconv_kernel_size, f"{prefix}.mlp_sconv")

    def attend(self, inputs: Tensor, positions: Tensor) -> Any:
        """inputs is [tokens, 1, size], or has a row each for the query, the key and the value."""
        rows = inputs.expand(-1, len(self._norms), -1).unbind(1)
        normed = [self.get_submodule(name)(x) for name, x in zip(self._norms, rows, strict=True)]
        return self.attn_sconv(self.attn(positions, *normed * (3 // len(normed))))


class Decoder(nn.Module):
    def __init__(self, vllm_config: VllmConfig, prefix: str) -> None:
        super().__init__()
        config = vllm_config.model_config.hf_text_config
        size, self._group = config.hidden_size, config.n_layers_per_attn_res_block
        self.embed_tokens = VocabParallelEmbedding(config.padded_vocab_size, size)
        self.embed_norm, self.norm = (RMSNorm(size, eps=config.rms_norm_eps) for _ in range(2))
        are_local = [index in config.local_layer_ids for index in range(config.num_hidden_layers)]
        self.layers: Any = nn.ModuleList(
            Layer(vllm_config, is_local, f"{prefix}.layers.{index}")
            for index, is_local in enumerate(are_local)
        )
        # The first layer attends to the embedding alone, and has no query.
        shapes = [(size,) if is_local else (3, size) for is_local in are_local[1:]]
        self.attn_queries = nn.ParameterList(parameter(*shape, dtype=torch.float32) for shape in shapes)
        self.mlp_queries = nn.ParameterList(parameter(size, dtype=torch.float32) for _ in are_local)
        self.output_query = parameter(size, dtype=torch.float32)

    def embed(self, input_ids: Tensor) -> Any:
        return self.embed_norm(self.embed_tokens(input_ids))

    def forward(self, embeddings: Tensor, input_ids: Tensor, positions: Tensor) -> Any:
        earlier: list[Tensor] = []
        latest, dtype = embeddings, embeddings.dtype
        for index, layer in enumerate(self.layers):
            inputs = _blend(self.attn_queries[index - 1], earlier, latest) if index else latest[:, None]
            attended = layer.attend(inputs.to(dtype), positions)
            if index % self._group:
                latest = latest.float() + attended
            else:
                earlier, latest = [*earlier, _unit(latest)], attended.float()
            normed = layer.mlp_norm(_blend(self.mlp_queries[index], earlier, latest)[:, 0].to(dtype))
            latest = (latest + layer.mlp_sconv(layer.mlp(normed))).to(dtype)
        return self.norm(_blend(self.output_query, earlier, latest)[:, 0].to(dtype))


class Inkling2ForCausalLM(TextModel):
    hf_to_vllm_mapper = WeightsMapper(
        orig_to_new_prefix=PREFIXES,
        orig_to_new_substr={
            ".attn_res.": ".",
            ".gate.bias": ".gate.e_score_correction_bias",
            "_l2_clip.scale": "_scale",
        },
    )

    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        config = vllm_config.model_config.hf_text_config
        require_fields(config, use_value_norm_no_gamma=True, attn_res_normalize_values=True, loop_config=None)
        saved = vars(config)
        config.update({own: saved[name] for name, own in _OF_TRANSFORMERS.items() if name in saved})
        if kinds := saved.get("layer_types"):
            config.local_layer_ids = [index for index, kind in enumerate(kinds) if kind == "hybrid_sliding"]
        decoder = Decoder(vllm_config, maybe_prefix(prefix, "model"))
        super().__init__(
            decoder, vllm_config, config.padded_vocab_size, soft_cap=config.final_logit_softcapping
        )

    def rearranged(self, weights: Iterable[tuple[str, Tensor]]) -> Iterable[tuple[str, Tensor]]:
        return separate_projections(weights, self.config.n_routed_experts)
