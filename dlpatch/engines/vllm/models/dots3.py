"""The language model of dots3.note, from vLLM's common layers and transformers' config.

Each layer has latent attention with an indexer or with a window, and the two kinds differ in size.
"""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn
from vllm.distributed.parallel_state import get_tensor_model_parallel_world_size
from vllm.model_executor.layers.attention.mla_attention import MLAAttention
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.layers.linear import ColumnParallelLinear, ReplicatedLinear, RowParallelLinear
from vllm.model_executor.layers.rotary_embedding import get_rope
from vllm.model_executor.models.deepseek_v2 import DeepseekV2MLP, DeepseekV2MoE, Indexer
from vllm.model_executor.models.utils import AutoWeightsLoader, WeightsMapper

from dlpatch.engines.vllm.models.plain import PlainModel

if TYPE_CHECKING:
    from vllm.config import VllmConfig

__all__ = ["Dots3NoteForCausalLM"]

_FUSED = {
    f".{owner}.{part}_proj": (f".{owner}.gate_up_proj", shard)
    for owner in ("mlp", "shared_experts")
    for shard, part in enumerate(("gate", "up"))
}
_MIXTURE = """hidden_size hidden_act moe_intermediate_size n_routed_experts n_shared_experts
num_experts_per_tok norm_topk_prob n_group topk_group routed_scaling_factor""".split()  # noqa: SIM905


class GatedLatentAttention(nn.Module):
    def __init__(self, vllm_config: VllmConfig, index: int, prefix: str) -> None:
        super().__init__()
        model, quantisation = vllm_config.model_config.hf_text_config, vllm_config.quant_config
        config, kind = model.per_layer_config[index], model.layer_types[index]
        hidden, heads, eps = config.hidden_size, config.num_attention_heads, config.rms_norm_eps
        low_rank, latent = config.q_lora_rank, config.kv_lora_rank
        nope, rope, value = config.qk_nope_head_dim, config.qk_rope_head_dim, config.v_head_dim
        self._nope, self._sizes = nope, [latent, rope]
        is_rescaled = vars(model).get("apply_mla_qkv_lora_rescale", True)
        self._scales = [(hidden / size) ** 0.5 if is_rescaled else 1.0 for size in (low_rank, latent)]

        def add(name: str, linear: type[Any], inputs: int, outputs: int) -> None:
            settings = {"bias": False, "quant_config": quantisation, "prefix": f"{prefix}.{name}"}
            self.add_module(name, linear(inputs, outputs, **settings))

        add("q_a_proj", ReplicatedLinear, hidden, low_rank)
        add("q_b_proj", ColumnParallelLinear, low_rank, heads * (nope + rope))
        add("kv_a_proj_with_mqa", ReplicatedLinear, hidden, latent + rope)
        add("kv_b_proj", ColumnParallelLinear, latent, heads * (nope + value))
        add("g_proj", ColumnParallelLinear, hidden, heads)
        add("o_proj", RowParallelLinear, heads * value, hidden)
        self.q_a_layernorm, self.kv_a_layernorm = RMSNorm(low_rank, eps), RMSNorm(latent, eps)
        self.k_rope_only_layernorm = RMSNorm(rope, eps)
        angles = model.rope_parameters[kind] | {"partial_rotary_factor": 1.0}
        self.rotary_emb = get_rope(rope, config.max_position_embeddings, False, angles)
        self.indexer = None
        if kind == "indexed_attention":
            shared = quantisation, vllm_config.cache_config, None
            self.indexer = Indexer(vllm_config, config, hidden, low_rank, *shared, f"{prefix}.indexer")
        self.attn = MLAAttention(
            num_heads=heads // get_tensor_model_parallel_world_size(),
            scale=(nope + rope) ** -0.5,
            qk_nope_head_dim=nope,
            qk_rope_head_dim=rope,
            v_head_dim=value,
            q_lora_rank=low_rank,
            kv_lora_rank=latent,
            kv_b_proj=self.kv_b_proj,
            cache_config=vllm_config.cache_config,
            prefix=f"{prefix}.attn",
            use_sparse=self.indexer is not None,
            indexer=self.indexer,
            sliding_window=model.sliding_window if kind == "sliding_attention" else None,
        )

    def forward(self: Any, positions: Tensor, hidden_states: Tensor) -> Any:
        low_rank = self.q_a_layernorm(self.q_a_proj(hidden_states)[0]) * self._scales[0]
        query = self.q_b_proj(low_rank)[0].unflatten(-1, (self.attn.num_heads, -1))
        latent, rope = self.kv_a_proj_with_mqa(hidden_states)[0].split_with_sizes(self._sizes, -1)
        latent, rope = self.kv_a_layernorm(latent) * self._scales[1], self.k_rope_only_layernorm(rope)
        query[..., self._nope :], rope = self.rotary_emb(positions, query[..., self._nope :], rope[:, None])
        if self.indexer is not None:
            self.indexer(hidden_states, low_rank, positions, self.rotary_emb)
        heads = self.attn(query, latent, rope).unflatten(-1, (self.attn.num_heads, -1))
        return self.o_proj((heads * self.g_proj(hidden_states)[0].sigmoid()[..., None]).flatten(1))[0]


class Layer(nn.Module):
    def __init__(self, vllm_config: VllmConfig, index: int, prefix: str) -> None:
        super().__init__()
        config, quantisation = vllm_config.model_config.hf_text_config, vllm_config.quant_config
        self.input_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.self_attn = GatedLatentAttention(vllm_config, index, f"{prefix}.self_attn")
        self.post_attention_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.mlp: nn.Module
        if config.mlp_layer_types[index] == "dense":
            sizes = config.hidden_size, config.intermediate_size
            self.mlp = DeepseekV2MLP(*sizes, config.hidden_act, quantisation, prefix=f"{prefix}.mlp")
        else:
            fields = {name: getattr(config, name) for name in _MIXTURE}
            mixture = SimpleNamespace(topk_method="noaux_tc", scoring_func="sigmoid", **fields)
            self.mlp = DeepseekV2MoE(
                mixture, vllm_config.parallel_config, quantisation, prefix=f"{prefix}.mlp"
            )

    def forward(self, positions: Tensor, x: Tensor, residual: Tensor | None) -> tuple[Tensor, Tensor]:
        x, total = (self.input_layernorm(x), x) if residual is None else self.input_layernorm(x, residual)
        x, total = self.post_attention_layernorm(self.self_attn(positions, x), total)
        return self.mlp(x), total


class Dots3NoteForCausalLM(PlainModel):
    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        super().__init__(vllm_config, partial(Layer, vllm_config), prefix)

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> Any:
        absent = ["vision_encoder.", "audio_encoder.", "mtp.", "model.mtp."]
        absent += [
            f"model.layers.{index}.self_attn.indexer."
            for index, layer in enumerate(self.model.layers)
            if layer.get_submodule("self_attn").indexer is None
        ]
        mapper = WeightsMapper(orig_to_new_stacked=_FUSED, orig_to_new_prefix=dict.fromkeys(absent))
        return AutoWeightsLoader(self).load_weights(weights, mapper=mapper)
