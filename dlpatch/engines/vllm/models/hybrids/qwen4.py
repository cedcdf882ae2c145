"""Qwen4. It has Qwen3.5's gated delta layers and experts, sparse attention, and several residual streams."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from vllm.distributed import get_tensor_model_parallel_world_size
from vllm.model_executor.layers.layernorm import GemmaRMSNorm
from vllm.model_executor.layers.linear import QKVParallelLinear, ReplicatedLinear, RowParallelLinear
from vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn import QwenGatedDeltaNetAttention
from vllm.model_executor.layers.rotary_embedding import get_rope
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding
from vllm.model_executor.models.qwen3_5 import Qwen3_5Model
from vllm.model_executor.models.qwen3_next import Qwen3NextSparseMoeBlock
from vllm.model_executor.models.utils import WeightsMapper, maybe_prefix

from dlpatch.engines.vllm.layers.recurrent.own import History, PooledIndexer, SparseAttention
from dlpatch.engines.vllm.models.hybrids.base import TextModel, own_heads
from dlpatch.engines.vllm.models.hybrids.qwen4_ngrams import NgramLayer, StreamNorm
from dlpatch.engines.vllm.support import SUPPORT

if TYPE_CHECKING:
    from vllm.config import VllmConfig

__all__ = ["Qwen4ForCausalLM"]


def _rotary(config: Any, head_size: int) -> Any:
    """Turns as many channels as in a head of attention. In a text, the three positions are the same."""
    parameters = {name: x for name, x in config.rope_parameters.items() if not name.startswith("mrope")}
    turned = int(config.head_dim * parameters.get("partial_rotary_factor", 1.0))
    parameters["partial_rotary_factor"] = turned / head_size
    return get_rope(head_size, config.max_position_embeddings, rope_parameters=parameters)


class Indexer(nn.Module):
    def __init__(self, vllm_config: VllmConfig, prefix: str) -> None:
        super().__init__()
        config = vllm_config.model_config.hf_text_config
        heads, size, self._pool = (
            config.indexer_n_heads,
            config.indexer_head_dim,
            config.indexer_compress_ratio,
        )
        self.index_qk_proj = ReplicatedLinear(
            config.hidden_size,
            (heads + 1) * size,
            bias=False,
            quant_config=vllm_config.quant_config,
            prefix=f"{prefix}.index_qk_proj",
        )
        self.q_layernorm, self.k_layernorm = (GemmaRMSNorm(size, eps=config.rms_norm_eps) for _ in range(2))
        self.rotary_emb, self._heads = _rotary(config, size), (heads + 1, size)
        self.history = History(size, self._pool, f"{prefix}.history")
        self.choose = PooledIndexer(heads, size, config.indexer_budget, self._pool, f"{prefix}.keys")

    def forward(self, x: Tensor, positions: Tensor) -> Any:
        heads = self.index_qk_proj(x)[0].unflatten(-1, self._heads)
        query = self.q_layernorm(heads[:, :-1].contiguous())
        key = self.k_layernorm(self.history(heads[:, -1]).mean(1))
        query = self.rotary_emb(positions, query.flatten(1), key.clone())[0].view(query.shape)
        # A pool's key is at the pool's first position.
        key = self.rotary_emb((positions - self._pool + 1).clamp(min=0), key, key.clone())[0]
        return self.choose(query, key, query.new_ones(query.shape[:2]))


class GatedAttention(nn.Module):
    def __init__(self, vllm_config: VllmConfig, prefix: str) -> None:
        super().__init__()
        config = vllm_config.model_config.hf_text_config
        heads, kv_heads, size = config.num_attention_heads, config.num_key_value_heads, config.head_dim
        options = {"bias": config.attention_bias, "quant_config": vllm_config.quant_config}
        self.qkv_proj = QKVParallelLinear(
            config.hidden_size, size, 2 * heads, kv_heads, prefix=f"{prefix}.qkv_proj", **options
        )
        self.o_proj = RowParallelLinear(
            heads * size, config.hidden_size, prefix=f"{prefix}.o_proj", **options
        )
        self.q_norm, self.k_norm = (GemmaRMSNorm(size, eps=config.rms_norm_eps) for _ in range(2))
        self.rotary_emb, self.indexer = _rotary(config, size), Indexer(vllm_config, f"{prefix}.indexer")
        heads, kv_heads = own_heads(heads), max(1, kv_heads // get_tensor_model_parallel_world_size())
        top_k = config.indexer_budget + config.indexer_compress_ratio - 1
        self.attn = SparseAttention(
            heads, size, size**-0.5, num_kv_heads=kv_heads, prefix=f"{prefix}.attn", top_k=top_k
        )
        self._heads, self._size = [2 * heads, kv_heads, kv_heads], size

    def forward(self, x: Tensor, positions: Tensor) -> Any:
        both, key, value = self.qkv_proj(x)[0].unflatten(-1, (-1, self._size)).split(self._heads, 1)
        query, gate = both[:, ::2], both[:, 1::2]
        normed = self.q_norm(query.contiguous()).flatten(1), self.k_norm(key.contiguous()).flatten(1)
        query, key = (each.unflatten(-1, (-1, self._size)) for each in self.rotary_emb(positions, *normed))
        output = self.attn.attend(query, key, value, self.indexer(x, positions))
        return self.o_proj((output * gate.sigmoid()).flatten(1))[0]


class StreamGates(nn.Module):
    """Mixes the streams [tokens, streams, size] into a block's input, and shares its output out to them."""

    def __init__(self, config: Any, prefix: str, has_block: bool = True) -> None:
        super().__init__()
        width = config.hc_count * config.hidden_size

        def linear(name: str, inputs: int, outputs: int) -> ReplicatedLinear:
            return ReplicatedLinear(inputs, outputs, bias=False, return_bias=False, prefix=f"{prefix}.{name}")

        self.hc_norm = StreamNorm(config)
        self.input_mix_weight_down = linear("input_mix_weight_down", width, config.hc_lowrank)
        self.input_mix_weight_up = linear("input_mix_weight_up", config.hc_lowrank, width)
        self.block_inject_weight = (
            linear("block_inject_weight", width, config.hc_count) if has_block else None
        )

    def forward(self, streams: Tensor, block: Any = None, *arguments: Any) -> Any:
        """Returns the streams after the block, or its input if there is none."""
        normed, count = self.hc_norm(streams), streams.shape[1]
        low = functional.silu(self.input_mix_weight_down(normed.flatten(1)) / count)
        x = (self.input_mix_weight_up(low).view(streams.shape).sigmoid() * normed).mean(1)
        if self.block_inject_weight is None:
            return x
        shares = 2 * (self.block_inject_weight(normed.flatten(1)) / count).sigmoid()
        return streams + shares[..., None] * block(x, *arguments)[:, None]


class Layer(nn.Module):
    def __init__(self, vllm_config: VllmConfig, index: int, prefix: str) -> None:
        super().__init__()
        config = vllm_config.model_config.hf_text_config
        self.linear_attn = self.self_attn = self.ple = None
        if config.layer_types[index] == "linear_attention":
            self.linear_attn = QwenGatedDeltaNetAttention(config, vllm_config, f"{prefix}.linear_attn")
        else:
            self.self_attn = GatedAttention(vllm_config, f"{prefix}.self_attn")
        if index + 1 in config.ple_layer_ids:
            self.ple = NgramLayer(vllm_config, config.ple_layer_ids.index(index + 1), f"{prefix}.ple")
        self.mlp = Qwen3NextSparseMoeBlock(vllm_config, f"{prefix}.mlp")
        self.attn_hyper_connection = StreamGates(config, f"{prefix}.attn_hyper_connection")
        self.mlp_hyper_connection = StreamGates(config, f"{prefix}.mlp_hyper_connection")

    def forward(self, streams: Tensor, input_ids: Tensor, positions: Tensor) -> Any:
        if self.ple is not None:
            streams = streams + self.ple(streams, input_ids)
        attention = (self.linear_attn,) if self.self_attn is None else (self.self_attn, positions)
        return self.mlp_hyper_connection(self.attn_hyper_connection(streams, *attention), self.mlp)


class Decoder(nn.Module):
    def __init__(self, vllm_config: VllmConfig, prefix: str) -> None:
        super().__init__()
        config = vllm_config.model_config.hf_text_config
        self.embed_tokens, self._streams = (
            VocabParallelEmbedding(config.vocab_size, config.hidden_size),
            config.hc_count,
        )
        indices = range(config.num_hidden_layers)
        self.layers = nn.ModuleList(
            Layer(vllm_config, index, f"{prefix}.layers.{index}") for index in indices
        )
        self.hyper_connection_mixer = StreamGates(config, f"{prefix}.hyper_connection_mixer", has_block=False)

    def embed(self, input_ids: Tensor) -> Any:
        return self.embed_tokens(input_ids)

    def forward(self, embeddings: Tensor, input_ids: Tensor, positions: Tensor) -> Any:
        streams, positions = torch.stack([embeddings] * self._streams, 1), torch.atleast_2d(positions)[0]
        for layer in self.layers:
            streams = layer(streams, input_ids, positions)
        return self.hyper_connection_mixer(streams)


class Qwen4ForCausalLM(TextModel):
    supports_mrope = True
    hf_to_vllm_mapper = Qwen3_5Model.hf_to_vllm_mapper | WeightsMapper(
        orig_to_new_prefix={"model.language_model.": "model.", "model.visual.": None, "mtp.": None}
    )

    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        model = vllm_config.model_config
        config = model.hf_text_config
        if config.ple_layer_ids and model.enable_prompt_embeds:
            SUPPORT.refuse("prompt embeddings for a model that embeds n-grams", "Send token ids.")
        config.output_gate_type = config.output_gate_type or config.hidden_act
        super().__init__(Decoder(vllm_config, maybe_prefix(prefix, "model")), vllm_config)

    def get_mrope_input_positions(self, input_tokens: Sequence[int], mm_features: Any) -> tuple[Tensor, int]:
        return torch.arange(len(input_tokens)).expand(3, -1), 0
