"""ZAYA1. Its queries and keys pass two convolutions, and half of its values come from the token before.

Its router is a small network with a memory across layers, and may choose to skip the experts. Attention is
a small part of the model, so each rank holds all of it.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from vllm.model_executor.layers.attention.attention import Attention
from vllm.model_executor.layers.fused_moe import FusedMoEFactory
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.layers.linear import ReplicatedLinear
from vllm.model_executor.layers.rotary_embedding import get_rope
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding
from vllm.model_executor.models.utils import WeightsMapper, extract_layer_index, maybe_prefix

from dlpatch.engines.vllm.layers.recurrent.own import History
from dlpatch.engines.vllm.models.hybrids.base import TextModel, WeightedConv, parameter, require_fields

if TYPE_CHECKING:
    from vllm.config import VllmConfig

__all__ = ["ZayaForCausalLM"]


class GroupedConv(nn.Module):
    """A convolution that mixes the channels of each head."""

    def __init__(self, heads: int, size: int, width: int, prefix: str) -> None:
        super().__init__()
        self.weight, self.bias = parameter(heads * size, size, width), parameter(heads * size)
        self.history, self._heads = History(heads * size, width, prefix), (heads, size)

    def forward(self, x: Tensor, offset: Tensor) -> Tensor:
        """Returns [tokens, heads, size]. `offset` is added to x, and to the zeros before a sequence."""
        past = (self.history(x) + offset).unflatten(-1, self._heads)
        mixed = torch.einsum("twhi,hoiw->tho", past, self.weight.unflatten(0, self._heads))
        return mixed + self.bias.view(self._heads)


class Projection(nn.Module):
    def __init__(self, vllm_config: VllmConfig, prefix: str) -> None:
        super().__init__()
        config = vllm_config.model_config.hf_config
        heads, kv_heads, size = config.num_attention_heads, config.num_key_value_heads, config.head_dim
        self._heads, self._size = [heads, kv_heads], size

        def linear(name: str, outputs: int, **options: Any) -> ReplicatedLinear:
            options |= {"quant_config": vllm_config.quant_config, "prefix": f"{prefix}.{name}"}
            return ReplicatedLinear(config.hidden_size, outputs, bias=config.attention_bias, **options)

        self.q_proj, self.k_proj = linear("q_proj", heads * size), linear("k_proj", kv_heads * size)
        self.v_proj_current = linear("v_proj_current", kv_heads * size // 2)
        self.v_proj_delayed = linear("v_proj_delayed", kv_heads * size // 2, skip_bias_add=True)
        self.delay = History(kv_heads * size // 2, 2, f"{prefix}.delay")
        channels = (heads + kv_heads) * size
        self.conv_qk_depthwise = WeightedConv(channels, config.cca_time0, f"{prefix}.depthwise")
        self.conv_qk_depthwise.bias = parameter(channels)
        self.conv_qk_grouped = GroupedConv(heads + kv_heads, size, config.cca_time1, f"{prefix}.grouped")

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        query, key = self.q_proj(x)[0], self.k_proj(x)[0]
        mixed = self.conv_qk_depthwise(torch.cat((query, key), -1))
        mixed_query, mixed_key = self.conv_qk_grouped(mixed, self.conv_qk_depthwise.bias).split(
            self._heads, 1
        )
        by_key_head = (len(x), self._heads[1], -1, self._size)
        means = (query.view(by_key_head) + key.view(by_key_head)) / 2
        delayed, bias = self.v_proj_delayed(x)
        delayed = self.delay(delayed)[:, 0]
        value = torch.cat((self.v_proj_current(x)[0], delayed if bias is None else delayed + bias), -1)
        return mixed_query + means.flatten(1, 2), mixed_key + means.mean(2), value


class ConvolvedAttention(nn.Module):
    def __init__(self, vllm_config: VllmConfig, prefix: str) -> None:
        super().__init__()
        config = vllm_config.model_config.hf_config
        kind, size = config.layer_types[extract_layer_index(prefix)], config.head_dim
        self.qkv_proj = Projection(vllm_config, f"{prefix}.qkv_proj")
        self.norm = RMSNorm(size, eps=1e-12, has_weight=False)
        self.temperature = parameter(config.num_key_value_heads)
        self.rotary_emb = get_rope(
            size, config.max_position_embeddings, rope_parameters=config.rope_parameters[kind]
        )
        self.attn = Attention(
            config.num_attention_heads,
            size,
            size**-0.5,
            num_kv_heads=config.num_key_value_heads,
            per_layer_sliding_window=config.sliding_window if kind == "hybrid_sliding" else None,
            prefix=f"{prefix}.attn",
        )
        self.o_proj = ReplicatedLinear(
            config.num_attention_heads * size,
            config.hidden_size,
            bias=config.attention_bias,
            quant_config=vllm_config.quant_config,
            prefix=f"{prefix}.o_proj",
        )

    def forward(self, x: Tensor, positions: Tensor) -> Any:
        query, key, value = self.qkv_proj(x)
        query, key = self.norm(query.contiguous()), self.norm(key.contiguous()) * self.temperature[:, None]
        query, key = self.rotary_emb(positions, query.flatten(1), key.flatten(1))
        return self.o_proj(self.attn(query, key, value))[0]


class Router(nn.Module):
    def __init__(self, config: Any, prefix: str) -> None:
        super().__init__()
        size = config.router_hidden_size
        self.down_proj = ReplicatedLinear(config.hidden_size, size, prefix=f"{prefix}.down_proj")
        self.router_states_scale = parameter(size) if extract_layer_index(prefix) else None
        self.norm = RMSNorm(size, eps=config.rms_norm_eps)
        self.fc1, self.fc2 = (ReplicatedLinear(size, size, prefix=f"{prefix}.fc{n}") for n in (1, 2))
        self.out_proj = ReplicatedLinear(
            size, config.num_experts + 1, bias=False, prefix=f"{prefix}.out_proj"
        )
        self.balancing_biases = parameter(config.num_experts + 1, dtype=torch.float32)

    def forward(self, x: Tensor, memory: Tensor | None) -> tuple[Tensor, Tensor]:
        """Returns the logits, and the memory for the next layer."""
        state = self.down_proj(x)[0]
        if memory is not None and self.router_states_scale is not None:
            state = state + memory * self.router_states_scale
        hidden = functional.gelu(self.fc2(functional.gelu(self.fc1(self.norm(state))[0]))[0])
        return self.out_proj(hidden)[0], state

    def route(
        self, hidden_states: Tensor, gating_output: Tensor, topk: int, renormalize: bool
    ) -> tuple[Tensor, Tensor]:
        shares = gating_output.float().softmax(-1)
        ids = (shares + self.balancing_biases).argmax(-1, keepdim=True)
        # The last choice skips the experts.
        is_expert = ids < shares.shape[-1] - 1
        return shares.gather(-1, ids) * is_expert, (ids * is_expert).int()


class Mixture(nn.Module):
    def __init__(self, vllm_config: VllmConfig, prefix: str) -> None:
        super().__init__()
        config = vllm_config.model_config.hf_config
        self.gate = Router(config, f"{prefix}.gate")
        self.experts = FusedMoEFactory(
            num_experts=config.num_experts,
            top_k=1,
            hidden_size=config.hidden_size,
            intermediate_size=config.moe_intermediate_size,
            activation=config.hidden_act,
            custom_routing_function=self.gate.route,
            quant_config=vllm_config.quant_config,
            prefix=f"{prefix}.experts",
        )

    def forward(self, x: Tensor, memory: Tensor | None) -> tuple[Tensor, Tensor]:
        logits, state = self.gate(x, memory)
        return self.experts(x, logits), state


class ScaledSum(nn.Module):
    def __init__(self, size: int) -> None:
        super().__init__()
        self.hidden_states_scale, self.hidden_states_bias = parameter(size), parameter(size)
        self.residual_scale, self.residual_bias = parameter(size), parameter(size)

    def forward(self, x: Tensor, residual: Tensor) -> Tensor:
        scaled = (x + self.hidden_states_bias) * self.hidden_states_scale
        return scaled + (residual + self.residual_bias) * self.residual_scale


class Layer(nn.Module):
    def __init__(self, vllm_config: VllmConfig, prefix: str) -> None:
        super().__init__()
        config = vllm_config.model_config.hf_config
        self.input_layernorm = RMSNorm(config.hidden_size, eps=config.rms_norm_eps)
        self.self_attn = ConvolvedAttention(vllm_config, f"{prefix}.self_attn")
        self.post_attention_residual_scale = ScaledSum(config.hidden_size)
        self.post_attention_layernorm = RMSNorm(config.hidden_size, eps=config.rms_norm_eps)
        self.mlp = Mixture(vllm_config, f"{prefix}.mlp")
        self.post_mlp_residual_scale = ScaledSum(config.hidden_size)
        self._dtype = vllm_config.model_config.dtype

    def forward(self, residual: Tensor, positions: Tensor, memory: Tensor | None) -> tuple[Tensor, Tensor]:
        """The residual is in float32."""
        attended = self.self_attn(self.input_layernorm(residual.to(self._dtype)), positions)
        residual = self.post_attention_residual_scale(attended, residual)
        mixed, state = self.mlp(self.post_attention_layernorm(residual.to(self._dtype)), memory)
        return self.post_mlp_residual_scale(mixed, residual), state


class Decoder(nn.Module):
    def __init__(self, vllm_config: VllmConfig, prefix: str) -> None:
        super().__init__()
        config = vllm_config.model_config.hf_config
        self.embed_tokens = VocabParallelEmbedding(config.vocab_size, config.hidden_size)
        self.input_hidden_states_scale = parameter(config.hidden_size)
        self.input_hidden_states_bias = parameter(config.hidden_size)
        names = [f"{prefix}.layers.{index}" for index in range(config.num_hidden_layers)]
        self.layers = nn.ModuleList(Layer(vllm_config, name) for name in names)
        self.norm = RMSNorm(config.hidden_size, eps=config.rms_norm_eps)

    def embed(self, input_ids: Tensor) -> Any:
        return self.embed_tokens(input_ids)

    def forward(self, embeddings: Tensor, input_ids: Tensor, positions: Tensor) -> Any:
        residual = ((embeddings + self.input_hidden_states_bias) * self.input_hidden_states_scale).float()
        memory = None
        for layer in self.layers:
            residual, memory = layer(residual, positions, memory)
        return self.norm(residual.to(embeddings.dtype))


class ZayaForCausalLM(TextModel):
    hf_to_vllm_mapper = WeightsMapper(
        orig_to_new_substr={".qk_norm.temp": ".temperature", ".router_mlp.": "."}
    )

    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        require_fields(vllm_config.model_config.hf_config, num_experts_per_tok=1, lm_head_bias=False)
        super().__init__(Decoder(vllm_config, maybe_prefix(prefix, "model")), vllm_config)
