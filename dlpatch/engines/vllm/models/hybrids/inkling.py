"""Inkling. Keys, values and what each block adds pass a short convolution, and positions come as a bias."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from vllm.model_executor.layers.fused_moe import FusedMoEFactory, GateLinear
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding
from vllm.model_executor.models.llama import LlamaMLP
from vllm.model_executor.models.utils import WeightsMapper, maybe_prefix

from dlpatch.engines.vllm.models.hybrids.base import TextModel, WeightedConv, parameter, require_fields
from dlpatch.engines.vllm.models.hybrids.inkling_parts import PREFIXES, AttentionBase, separate_projections

if TYPE_CHECKING:
    from vllm.config import VllmConfig

__all__ = ["InklingForCausalLM"]

# transformers saves the model without its towers under names of its own.
_OF_TRANSFORMERS = {
    ".self_attn.q_proj.": ".attn.wq_du.",
    ".self_attn.k_proj.": ".attn.wk_dv.",
    ".self_attn.v_proj.": ".attn.wv_dv.",
    ".self_attn.r_proj.": ".attn.wr_du.",
    ".self_attn.o_proj.": ".attn.wo_ud.",
    ".self_attn.": ".attn.",
    "sconv.conv1d.": "sconv.",
    ".input_layernorm.": ".attn_norm.",
    ".post_attention_layernorm.": ".mlp_norm.",
    ".embed_tokens.embed_norm.": ".embed_norm.",
}


class InklingAttention(AttentionBase):
    def __init__(self, vllm_config: VllmConfig, is_local: bool, prefix: str) -> None:
        super().__init__(vllm_config, is_local, -1.0, prefix)
        channels, width = self.kv_heads * self.size, self.config.conv_kernel_size
        self.k_sconv = WeightedConv(channels, width, f"{prefix}.k_sconv", is_split=True)
        self.v_sconv = WeightedConv(channels, width, f"{prefix}.v_sconv", is_split=True)
        self.q_norm, self.k_norm = (RMSNorm(self.size, eps=self.config.rms_norm_eps) for _ in range(2))

    def forward(self, x: Tensor, positions: Tensor) -> Any:
        key, value, by_head = self.wk_dv(x), self.wv_dv(x), (len(x), -1, self.size)
        query = self.q_norm(self.wq_du(x).view(by_head))
        key = self.k_norm((key + self.k_sconv(key)).view(by_head))
        value = (value + self.v_sconv(value)).view(by_head)
        relative = self.wr_du(x).view(len(x), self.heads, -1)
        return self.wo_ud(self.attend(positions, query, key, value, relative))


class DenseBlock(LlamaMLP):
    def __init__(self, vllm_config: VllmConfig, prefix: str) -> None:
        config = vllm_config.model_config.hf_text_config
        sizes = config.hidden_size, config.intermediate_size
        super().__init__(*sizes, config.hidden_act, quant_config=vllm_config.quant_config, prefix=prefix)
        self.global_scale = parameter(1)

    def forward(self, x: Tensor) -> Any:
        return super().forward(x) * self.global_scale


class Mixture(nn.Module):
    """The shared experts compete with the chosen ones for weight, so they run as experts that always win."""

    def __init__(self, vllm_config: VllmConfig, prefix: str) -> None:
        super().__init__()
        self.config = config = vllm_config.model_config.hf_text_config
        experts = config.n_routed_experts + config.n_shared_experts
        self.gate = GateLinear(config.hidden_size, experts, out_dtype=torch.float32, prefix=f"{prefix}.gate")
        self.gate.e_score_correction_bias = parameter(config.n_routed_experts, dtype=torch.float32)
        self.gate.global_scale = parameter(1, dtype=torch.float32)
        self.experts = FusedMoEFactory(
            num_experts=experts,
            top_k=config.num_experts_per_tok + config.n_shared_experts,
            hidden_size=config.hidden_size,
            intermediate_size=config.moe_intermediate_size,
            activation=config.hidden_act,
            custom_routing_function=self.route,
            quant_config=vllm_config.quant_config,
            prefix=f"{prefix}.experts",
        )

    def route(
        self, hidden_states: Tensor, gating_output: Tensor, topk: int, renormalize: bool
    ) -> tuple[Tensor, Tensor]:
        logits, bias = gating_output.float(), self.gate.e_score_correction_bias
        always = functional.pad(bias, (0, self.config.n_shared_experts), value=torch.inf)
        ids = (logits.sigmoid() + always).topk(topk).indices
        shares = functional.logsigmoid(logits.gather(-1, ids)).softmax(-1)
        return shares * (self.config.route_scale * self.gate.global_scale), ids.int()

    def forward(self, x: Tensor) -> Any:
        return self.experts(x, self.gate(x)[0])


class Layer(nn.Module):
    def __init__(self, vllm_config: VllmConfig, index: int, prefix: str) -> None:
        super().__init__()
        config = vllm_config.model_config.hf_text_config
        size, is_local = config.hidden_size, config.layer_types[index] == "hybrid_sliding"
        self.attn_norm, self.mlp_norm = (RMSNorm(size, eps=config.rms_norm_eps) for _ in range(2))
        self.attn = InklingAttention(vllm_config, is_local, f"{prefix}.attn")
        block = DenseBlock if config.mlp_layer_types[index] == "dense" else Mixture
        self.mlp = block(vllm_config, f"{prefix}.mlp")
        self.attn_sconv = WeightedConv(size, config.conv_kernel_size, f"{prefix}.attn_sconv")
        self.mlp_sconv = WeightedConv(size, config.conv_kernel_size, f"{prefix}.mlp_sconv")

    def forward(self, residual: Tensor, positions: Tensor) -> Any:
        attended = self.attn(self.attn_norm(residual), positions)
        normed, residual = self.mlp_norm(attended + self.attn_sconv(attended), residual)
        mixed = self.mlp(normed)
        return residual + (mixed + self.mlp_sconv(mixed))


class Decoder(nn.Module):
    def __init__(self, vllm_config: VllmConfig, prefix: str) -> None:
        super().__init__()
        config = vllm_config.model_config.hf_text_config
        self.embed_tokens = VocabParallelEmbedding(config.vocab_size, config.hidden_size)
        self.embed_norm, self.norm = (RMSNorm(config.hidden_size, eps=config.rms_norm_eps) for _ in range(2))
        indices = range(config.num_hidden_layers)
        self.layers = nn.ModuleList(
            Layer(vllm_config, index, f"{prefix}.layers.{index}") for index in indices
        )

    def embed(self, input_ids: Tensor) -> Any:
        return self.embed_norm(self.embed_tokens(input_ids))

    def forward(self, embeddings: Tensor, input_ids: Tensor, positions: Tensor) -> Any:
        for layer in self.layers:
            embeddings = layer(embeddings, positions)
        return self.norm(embeddings)


class InklingForCausalLM(TextModel):
    hf_to_vllm_mapper = WeightsMapper(
        orig_to_new_prefix=PREFIXES,
        orig_to_new_substr={".w2_md.": ".down_proj.", ".gate.bias": ".gate.e_score_correction_bias"}
        | _OF_TRANSFORMERS,
        orig_to_new_stacked={
            ".mlp.gate_proj.": (".mlp.gate_up_proj.", 0),
            ".mlp.up_proj.": (".mlp.gate_up_proj.", 1),
        },
    )

    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        config = vllm_config.model_config.hf_text_config
        require_fields(config, gate_activation="sigmoid", norm_after_topk=True, shared_expert_sink=True)
        require_fields(config, final_logit_softcapping=None)
        super().__init__(
            Decoder(vllm_config, maybe_prefix(prefix, "model")),
            vllm_config,
            scale=1 / config.logits_mup_width_multiplier,
        )

    def rearranged(self, weights: Iterable[tuple[str, Tensor]]) -> Iterable[tuple[str, Tensor]]:
        return separate_projections(weights, self.config.n_routed_experts)
