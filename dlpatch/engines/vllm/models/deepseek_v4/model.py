"""The model and its MTP drafter."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.layers.linear import ReplicatedLinear
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead, VocabParallelEmbedding
from vllm.model_executor.models.utils import WeightsMapper, maybe_prefix
from vllm.models.deepseek_v4.cpu import model as engine

from dlpatch.engines.vllm.models.deepseek_v4.parts import HyperHead

if TYPE_CHECKING:
    from vllm.config import VllmConfig

__all__ = ["DeepSeekV4MTP", "DeepseekV4ForCausalLM"]

DeepseekV4ForCausalLM = engine.DeepseekV4ForCausalLM


class _Predictor(nn.Module):
    """One decoder layer, which reads the target's streams and the next token."""

    is_fused_shared_expert_enabled = False
    load_weights = engine.DeepseekV4Model.load_weights
    get_expert_mapping = engine.DeepseekV4Model.get_expert_mapping

    def __init__(self, vllm_config: VllmConfig, prefix: str) -> None:
        super().__init__()
        self.config = config = vllm_config.model_config.hf_config
        size, index = config.hidden_size, config.num_hidden_layers
        self.embed_tokens = VocabParallelEmbedding(config.vocab_size, size)
        self.enorm, self.hnorm, self.norm = (RMSNorm(size, config.rms_norm_eps) for _ in range(3))
        self.e_proj, self.h_proj = (
            ReplicatedLinear(
                size,
                size,
                bias=False,
                return_bias=False,
                quant_config=vllm_config.quant_config,
                prefix=f"{prefix}.{name}",
            )
            for name in ("e_proj", "h_proj")
        )
        self.layers = nn.ModuleDict(
            {str(index): engine.DeepseekV4DecoderLayer(vllm_config, f"{prefix}.layers.{index}")}
        )
        self.hc_head_fn, self.hc_head_base, self.hc_head_scale = (
            nn.Parameter(torch.empty(shape, dtype=torch.float32), requires_grad=False)
            for shape in [(config.hc_mult, config.hc_mult * size), (config.hc_mult,), (1,)]
        )
        self.hc_head_op = HyperHead()

    def forward(self, embedded: Tensor, positions: Tensor, streams: Tensor) -> Any:
        (layer,) = self.layers.values()
        rows = self.h_proj(self.hnorm(streams.reshape(-1, self.config.hidden_size)))
        # No token comes before the first.
        embedded = self.e_proj(self.enorm(embedded.masked_fill(positions[:, None] == 0, 0)))
        return layer(rows.unflatten(0, (len(embedded), -1)) + embedded[:, None], positions, None)[0].flatten(
            1
        )

    def joined(self, streams: Tensor) -> Any:
        config, weights = self.config, (self.hc_head_fn, self.hc_head_scale, self.hc_head_base)
        return self.norm(
            self.hc_head_op(
                streams.unflatten(1, (config.hc_mult, -1)), *weights, config.rms_norm_eps, config.hc_eps
            )
        )


class DeepSeekV4MTP(nn.Module):
    packed_modules_mapping = DeepseekV4ForCausalLM.packed_modules_mapping

    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        super().__init__()
        self.config = config = vllm_config.model_config.hf_config
        self.model = _Predictor(vllm_config, maybe_prefix(prefix, "model"))
        # The speculator puts the target's embedding and head in the place of these.
        self.lm_head = ParallelLMHead(config.vocab_size, config.hidden_size)
        self.logits_processor = LogitsProcessor(config.vocab_size)

    def embed_input_ids(self, input_ids: Tensor) -> Any:
        return self.model.embed_tokens(input_ids)

    def forward(
        self,
        input_ids: Tensor,
        positions: Tensor,
        hidden_states: Tensor,
        intermediate_tensors: None = None,
        inputs_embeds: Tensor | None = None,
        spec_step_idx: int = 0,
    ) -> Any:
        return self.model(
            self.embed_input_ids(input_ids) if inputs_embeds is None else inputs_embeds,
            positions,
            hidden_states,
        )

    def compute_logits(self, hidden_states: Tensor, spec_step_idx: int = 0) -> Any:
        return self.logits_processor(self.lm_head, self.model.joined(hidden_states))

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> set[str]:
        block = f"layers.{self.config.num_hidden_layers}."
        in_block = {f"mtp.0.{part}": block + part for part in ("attn", "ffn", "hc_attn", "hc_ffn")}
        names = WeightsMapper(
            orig_to_new_prefix={"mtp.0.emb.": None, "mtp.0.head.": None, **in_block, "mtp.0.": ""},
            orig_to_new_substr={".shared_experts.w2": ".shared_experts.down_proj"},
            orig_to_new_suffix={".ffn.gate.bias": ".ffn.gate.e_score_correction_bias"},
        )
        own = ((name, tensor) for name, tensor in weights if name.startswith("mtp.0."))
        return {f"model.{name}" for name in self.model.load_weights(names.apply(own))}
