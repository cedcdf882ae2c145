"""GLM-5.3. Kimi's gated delta layers alternate with sparse latent attention, whose indexer pools its keys.

The residual is several streams, which a doubly stochastic matrix mixes at each block.
"""

from __future__ import annotations

import copy
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from vllm.model_executor.layers.fused_moe import FusedMoEFactory, GateLinear
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.layers.linear import ColumnParallelLinear, ReplicatedLinear, RowParallelLinear
from vllm.model_executor.layers.mamba.gdn.kimi_gdn_linear_attn import KimiGatedDeltaNetAttention
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding
from vllm.model_executor.models.llama import LlamaMLP
from vllm.model_executor.models.utils import WeightsMapper, maybe_prefix

from dlpatch.engines.shared.layers.experts import clamped_swiglu
from dlpatch.engines.vllm.layers.recurrent.own import History, HyperMix, PooledIndexer, SparseLatentAttention
from dlpatch.engines.vllm.models.hybrids.base import TextModel, own_heads, parameter, require_fields

if TYPE_CHECKING:
    from vllm.config import VllmConfig

__all__ = ["Glm5NextForCausalLM"]

_DELTA_PROJECTIONS = ("q_proj", "k_proj", "v_proj", "b_proj", "f_a_proj")


class Indexer(nn.Module):
    def __init__(self, vllm_config: VllmConfig, prefix: str) -> None:
        super().__init__()
        config = vllm_config.model_config.hf_text_config
        heads, size, pool = config.index_n_heads, config.index_head_dim, config.index_kpool
        options = {"bias": False, "quant_config": vllm_config.quant_config, "return_bias": False}
        self.wq_b = ReplicatedLinear(config.q_lora_rank, heads * size, prefix=f"{prefix}.wq_b", **options)
        self.wk = ReplicatedLinear(config.hidden_size, size, prefix=f"{prefix}.wk", **options)
        self.weights_proj = ReplicatedLinear(
            config.hidden_size, heads, prefix=f"{prefix}.weights_proj", **options
        )
        self.k_norm = nn.LayerNorm(size, eps=1e-6)
        self.index_kpool_compress_gate = parameter(size, config.hidden_size)
        self.index_kpool_compress_ape = parameter(pool, size, dtype=torch.float32)
        self.history = History(2 * size, pool, f"{prefix}.history")
        self.choose = PooledIndexer(heads, size, config.index_topk, pool, f"{prefix}.keys")

    def forward(self, x: Tensor, query_latent: Tensor) -> Any:
        own = self.k_norm(self.wk(x)), functional.linear(x, self.index_kpool_compress_gate)
        keys, gates = self.history(torch.cat(own, -1)).chunk(2, -1)
        key = ((gates + self.index_kpool_compress_ape).softmax(1) * keys).sum(1).to(x.dtype)
        return self.choose(
            self.wq_b(query_latent).unflatten(-1, (-1, key.shape[-1])), key, self.weights_proj(x)
        )


class SparseAttention(nn.Module):
    def __init__(self, vllm_config: VllmConfig, has_indexer: bool, prefix: str) -> None:
        super().__init__()
        config = vllm_config.model_config.hf_text_config
        hidden, heads, latent = config.hidden_size, config.num_attention_heads, config.kv_lora_rank
        self._heads, self._sizes = own_heads(heads), [config.qk_nope_head_dim, config.v_head_dim]

        def linear(kind: type, name: str, inputs: int, outputs: int) -> Any:
            options = {"bias": False, "quant_config": vllm_config.quant_config, "return_bias": False}
            return kind(inputs, outputs, prefix=f"{prefix}.{name}", **options)

        self.q_a_proj = linear(ReplicatedLinear, "q_a_proj", hidden, config.q_lora_rank)
        self.q_b_proj = linear(ColumnParallelLinear, "q_b_proj", config.q_lora_rank, heads * self._sizes[0])
        self.kv_a_proj_with_mqa = linear(ReplicatedLinear, "kv_a_proj_with_mqa", hidden, latent)
        self.o_proj = linear(RowParallelLinear, "o_proj", heads * self._sizes[1], hidden)
        # Its weight is absorbed into the query and the output.
        self.kv_b_proj = ColumnParallelLinear(
            latent, heads * sum(self._sizes), bias=False, prefix=f"{prefix}.kv_b_proj"
        )
        self.q_a_layernorm = RMSNorm(config.q_lora_rank, eps=config.rms_norm_eps)
        self.kv_a_layernorm = RMSNorm(latent, eps=config.rms_norm_eps)
        self.indexer = Indexer(vllm_config, f"{prefix}.indexer") if has_indexer else None
        top_k = config.index_topk + config.index_kpool - 1
        self.attn = SparseLatentAttention(
            self._heads, latent, self._sizes[0] ** -0.5, top_k, f"{prefix}.attn"
        )

    def forward(self, x: Tensor, indices: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """A layer without an indexer takes the indices of the last one that has."""
        query_latent = self.q_a_layernorm(self.q_a_proj(x))
        if self.indexer is not None:
            indices = self.indexer(x, query_latent)
        to_key, to_value = self.kv_b_proj.weight.unflatten(0, (self._heads, -1)).split(self._sizes, 1)
        query = self.q_b_proj(query_latent).unflatten(-1, (self._heads, -1))
        query = (query.transpose(0, 1) @ to_key).transpose(0, 1).contiguous()
        output = self.attn(query, self.kv_a_layernorm(self.kv_a_proj_with_mqa(x)), indices)
        return self.o_proj((output.transpose(0, 1) @ to_value.mT).transpose(0, 1).flatten(1)), indices


def _delta_layer(vllm_config: VllmConfig, prefix: str) -> KimiGatedDeltaNetAttention:
    config = copy.copy(vllm_config.model_config.hf_text_config)
    config.linear_attn_config = {
        "head_dim": config.linear_head_dim,
        "num_heads": config.linear_num_heads,
        "short_conv_kernel_size": config.linear_conv_kernel_dim,
        "gate_lower_bound": config.linear_lower_bound,
    }
    layer = KimiGatedDeltaNetAttention(config, vllm_config, prefix)
    # This loader wants the shard as an argument, and vLLM's common loader leaves it on the tensor.
    load = layer.conv1d.weight.weight_loader
    layer.conv1d.weight.weight_loader = lambda weight, tensor: load(weight, tensor, tensor.shard_id)
    return layer


class ClampedBlock(LlamaMLP):
    def __init__(self, vllm_config: VllmConfig, width: int, prefix: str, **options: Any) -> None:
        config = vllm_config.model_config.hf_text_config
        options |= {"quant_config": vllm_config.quant_config, "prefix": prefix}
        super().__init__(config.hidden_size, width, config.hidden_act, **options)
        self._limit = config.swiglu_limit

    def forward(self, x: Tensor) -> Any:
        gate, up = self.gate_up_proj(x)[0].chunk(2, -1)
        return self.down_proj(clamped_swiglu(gate, up, limit=self._limit))[0]


class Mixture(nn.Module):
    def __init__(self, vllm_config: VllmConfig, prefix: str) -> None:
        super().__init__()
        config = vllm_config.model_config.hf_text_config
        count, width = config.n_routed_experts, config.moe_intermediate_size
        self.gate = GateLinear(config.hidden_size, count, out_dtype=torch.float32, prefix=f"{prefix}.gate")
        self.gate.e_score_correction_bias = parameter(count, dtype=torch.float32)
        self.shared_experts = ClampedBlock(
            vllm_config, width * config.n_shared_experts, f"{prefix}.shared_experts", reduce_results=False
        )
        self.experts = FusedMoEFactory(
            num_experts=count,
            top_k=config.num_experts_per_tok,
            hidden_size=config.hidden_size,
            intermediate_size=width,
            swiglu_limit=config.swiglu_limit,
            scoring_func="sigmoid",
            renormalize=config.norm_topk_prob,
            use_grouped_topk=True,
            num_expert_group=config.n_group,
            topk_group=config.topk_group,
            routed_scaling_factor=config.routed_scaling_factor,
            e_score_correction_bias=self.gate.e_score_correction_bias,
            shared_experts=self.shared_experts,
            quant_config=vllm_config.quant_config,
            prefix=f"{prefix}.experts",
        )

    def forward(self, x: Tensor) -> Any:
        return self.experts(x, self.gate(x)[0])


class HyperConnection(HyperMix):
    """Weighs the streams [tokens, streams, size] for a block's input, and for its output."""

    def __init__(self, config: Any) -> None:
        count = config.hc_mult
        super().__init__(
            count, config.hidden_size, config.rms_norm_eps, config.hc_eps, config.hc_sinkhorn_iters
        )
        self.fn = parameter((2 + count) * count, count * config.hidden_size, dtype=torch.float32)
        self.base = parameter((2 + count) * count, dtype=torch.float32)
        self.scale = parameter(3, dtype=torch.float32)

    def forward(self, streams: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the input, each stream's share of the output, and the mixed streams."""
        x, shares, mixes = self.mix(streams, self.fn, self.scale, self.base)
        return x, shares[..., None].to(x.dtype), mixes.to(x.dtype).mT @ streams


class Layer(nn.Module):
    def __init__(self, vllm_config: VllmConfig, index: int, prefix: str) -> None:
        super().__init__()
        config = vllm_config.model_config.hf_text_config
        self._is_recurrent, name = config.layer_types[index] == "linear_attention", f"{prefix}.self_attn"
        self.self_attn = (
            _delta_layer(vllm_config, name)
            if self._is_recurrent
            else SparseAttention(vllm_config, config.indexer_types[index] != "shared", name)
        )
        self.mlp = (
            Mixture(vllm_config, f"{prefix}.mlp")
            if config.mlp_layer_types[index] == "sparse"
            else ClampedBlock(vllm_config, config.intermediate_size, f"{prefix}.mlp")
        )
        self.input_layernorm = RMSNorm(config.hidden_size, eps=config.rms_norm_eps)
        self.post_attention_layernorm = RMSNorm(config.hidden_size, eps=config.rms_norm_eps)
        self.attn_hc, self.ffn_hc = HyperConnection(config), HyperConnection(config)

    def forward(self, streams: Tensor, positions: Tensor, indices: Any) -> tuple[Tensor, Any]:
        x, shares, streams = self.attn_hc(streams)
        if self._is_recurrent:
            x = self.self_attn(self.input_layernorm(x), positions)
        else:
            x, indices = self.self_attn(self.input_layernorm(x), indices)
        x, shares, streams = self.ffn_hc(streams + shares * x[:, None])
        return streams + shares * self.mlp(self.post_attention_layernorm(x))[:, None], indices


class Decoder(nn.Module):
    def __init__(self, vllm_config: VllmConfig, prefix: str) -> None:
        super().__init__()
        config = vllm_config.model_config.hf_text_config
        self.embed_tokens = VocabParallelEmbedding(config.vocab_size, config.hidden_size)
        indices = range(config.num_hidden_layers)
        self.layers = nn.ModuleList(
            Layer(vllm_config, index, f"{prefix}.layers.{index}") for index in indices
        )
        self.norm, self._streams = RMSNorm(config.hidden_size, eps=config.rms_norm_eps), config.hc_mult

    def embed(self, input_ids: Tensor) -> Any:
        return self.embed_tokens(input_ids)

    def forward(self, embeddings: Tensor, input_ids: Tensor, positions: Tensor) -> Any:
        streams, indices = torch.stack([embeddings] * self._streams, 1), None
        for layer in self.layers:
            streams, indices = layer(streams, positions, indices)
        return self.norm(streams.mean(1))


class Glm5NextForCausalLM(TextModel):
    hf_to_vllm_mapper = WeightsMapper(
        orig_to_new_prefix={"model.language_model.": "model.", "model.visual.": None},
        orig_to_new_substr={".hc_attn_": ".attn_hc.", ".hc_ffn_": ".ffn_hc."},
        orig_to_new_stacked={
            **{f".{name}.": (".in_proj_qkvgfab.", shard) for shard, name in enumerate(_DELTA_PROJECTIONS)},
            **{f".{part}_conv1d.": (".conv1d.", shard) for shard, part in enumerate("qkv")},
            **{
                f".{block}.{name}.": (f".{block}.gate_up_proj.", shard)
                for block in ("mlp", "shared_experts")
                for shard, name in enumerate(("gate_proj", "up_proj"))
            },
        },
    )

    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        config = vllm_config.model_config.hf_text_config
        require_fields(config, index_kpool_always_select_tail=True, attention_bias=False, hidden_act="silu")
        super().__init__(Decoder(vllm_config, maybe_prefix(prefix, "model")), vllm_config)
