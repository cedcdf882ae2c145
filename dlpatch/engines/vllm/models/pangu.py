"""Pangu Pro MoE, under the weight names of its checkpoint.

Its router takes a softmax over all experts, splits them into as many equal groups as a token has experts,
picks the best of each group, and multiplies each weight by that expert's learned scale.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.fused_moe import FusedMoEFactory
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.layers.linear import ReplicatedLinear
from vllm.model_executor.models.llama import LlamaAttention, LlamaMLP
from vllm.model_executor.models.utils import AutoWeightsLoader, WeightsMapper

from dlpatch.engines.vllm.models.plain import PlainModel

if TYPE_CHECKING:
    from vllm.config import VllmConfig

__all__ = ["PanguProMoEForCausalLM"]

_FUSED = {
    ".q_proj": (".qkv_proj", "q"),
    ".k_proj": (".qkv_proj", "k"),
    ".v_proj": (".qkv_proj", "v"),
    ".shared_expert.gate_proj": (".shared_expert.gate_up_proj", 0),
    ".shared_expert.up_proj": (".shared_expert.gate_up_proj", 1),
}


class GroupedMixture(nn.Module):
    def __init__(self, vllm_config: VllmConfig, prefix: str) -> None:
        super().__init__()
        config, quantisation = vllm_config.model_config.hf_config, vllm_config.quant_config
        self.gate = ReplicatedLinear(
            config.hidden_size, config.num_experts, bias=False, prefix=f"{prefix}.gate"
        )
        self.router_scale = nn.Parameter(torch.empty(1, config.num_experts), requires_grad=False)
        self.shared_expert = None
        if config.shared_expert_intermediate_size:
            self.shared_expert = LlamaMLP(
                config.hidden_size,
                config.shared_expert_intermediate_size,
                config.hidden_act,
                quant_config=quantisation,
                prefix=f"{prefix}.shared_expert",
                reduce_results=False,
            )
        self.experts = FusedMoEFactory(
            num_experts=config.num_experts,
            top_k=config.num_experts_per_tok,
            hidden_size=config.hidden_size,
            intermediate_size=config.moe_intermediate_size,
            activation=config.hidden_act,
            custom_routing_function=self.route,
            shared_experts=self.shared_expert,
            quant_config=quantisation,
            prefix=f"{prefix}.experts",
        )

    def route(
        self, hidden_states: Tensor, gating_output: Tensor, topk: int, renormalize: bool
    ) -> tuple[Tensor, Tensor]:
        groups = gating_output.float().softmax(-1).unflatten(-1, (topk, -1))
        weights, best = groups.max(-1)
        ids = best + torch.arange(topk, device=best.device) * groups.shape[-1]
        return weights * self.router_scale.float().flatten()[ids], ids

    def forward(self, hidden_states: Tensor) -> Any:
        return self.experts(hidden_states, self.gate(hidden_states)[0])


class Layer(nn.Module):
    def __init__(self, vllm_config: VllmConfig, prefix: str) -> None:
        super().__init__()
        config = vllm_config.model_config.hf_config
        self.input_layernorm = RMSNorm(config.hidden_size, eps=config.rms_norm_eps)
        self.self_attn = LlamaAttention(
            config,
            config.hidden_size,
            config.num_attention_heads,
            config.num_key_value_heads,
            config.max_position_embeddings,
            quant_config=vllm_config.quant_config,
            bias=True,
            bias_o_proj=True,
            cache_config=vllm_config.cache_config,
            prefix=f"{prefix}.self_attn",
        )
        self.post_attention_layernorm = RMSNorm(config.hidden_size, eps=config.rms_norm_eps)
        self.mlp = GroupedMixture(vllm_config, f"{prefix}.mlp")

    def forward(
        self, positions: Tensor, hidden_states: Tensor, residual: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        if residual is None:
            hidden_states, residual = self.input_layernorm(hidden_states), hidden_states
        else:
            hidden_states, residual = self.input_layernorm(hidden_states, residual)
        hidden_states, total = self.post_attention_layernorm(
            self.self_attn(positions, hidden_states), residual
        )
        return self.mlp(hidden_states), total


class PanguProMoEForCausalLM(PlainModel):
    packed_modules_mapping = {  # noqa: RUF012 - vLLM reads it from the class
        "qkv_proj": ["q_proj", "k_proj", "v_proj"],
        "gate_up_proj": ["gate_proj", "up_proj"],
    }

    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        super().__init__(vllm_config, lambda _, name: Layer(vllm_config, name), prefix)

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> Any:
        return AutoWeightsLoader(self).load_weights(weights, mapper=WeightsMapper(orig_to_new_stacked=_FUSED))
