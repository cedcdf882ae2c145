"""What Inkling and Inkling 2 share: the projections of attention, and the layout of their checkpoints."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.linear import ColumnParallelLinear, RowParallelLinear

from dlpatch.engines.vllm.layers.recurrent.own import RelativeAttention
from dlpatch.engines.vllm.models.hybrids.base import own_heads, parameter

if TYPE_CHECKING:
    from vllm.config import VllmConfig

__all__ = ["PREFIXES", "AttentionBase", "separate_projections"]

PREFIXES = {
    "model.llm.unembed.": "lm_head.",
    "model.llm.embed.": "model.embed_tokens.",
    "model.llm.": "model.",
    **dict.fromkeys(("model.visual.", "model.audio.", "model.mtp.", "mtp.")),
}


class AttentionBase(nn.Module):
    """Holds the projections and the cache. `power` of the head's size is the scale of the scores."""

    def __init__(self, vllm_config: VllmConfig, is_local: bool, power: float, prefix: str) -> None:
        super().__init__()
        config = vllm_config.model_config.hf_text_config
        self.config, self.is_local, self._quantisation = config, is_local, vllm_config.quant_config
        self.all_heads, self.all_kv_heads, self.size = (
            getattr(config, "swa_" * is_local + name)
            for name in ("num_attention_heads", "num_key_value_heads", "head_dim")
        )
        self.heads, self.kv_heads = own_heads(self.all_heads), own_heads(self.all_kv_heads)
        self.wq_du = self.projection(self.all_heads * self.size, f"{prefix}.wq_du")
        self.wk_dv = self.projection(self.all_kv_heads * self.size, f"{prefix}.wk_dv")
        self.wv_dv = self.projection(self.all_kv_heads * self.size, f"{prefix}.wv_dv")
        self.wr_du = self.projection(self.all_heads * config.d_rel, f"{prefix}.wr_du")
        self.wo_ud = RowParallelLinear(
            self.all_heads * self.size, config.hidden_size, **self._options(f"{prefix}.wo_ud")
        )
        window = config.sliding_window_size if is_local else None
        self.rel_logits_proj = nn.ParameterDict(
            {"proj": parameter(config.d_rel, window or config.rel_extent)}
        )
        self.attn = RelativeAttention(
            self.heads,
            self.size,
            self.size**power,
            num_kv_heads=self.kv_heads,
            prefix=f"{prefix}.attn",
            window=window,
            rank=config.d_rel,
            extent=window or config.rel_extent,
        )

    def projection(self, outputs: int, prefix: str) -> ColumnParallelLinear:
        return ColumnParallelLinear(self.config.hidden_size, outputs, **self._options(prefix))

    def _options(self, prefix: str) -> dict[str, Any]:
        return {"bias": False, "quant_config": self._quantisation, "prefix": prefix, "return_bias": False}

    def attend(
        self,
        positions: Tensor,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        relative: Tensor,
        sinks: Any = None,
    ) -> Tensor:
        """All but the sinks are [tokens, heads, size]. Returns [tokens, heads * size]."""
        if not self.is_local and (floor := self.config.log_scaling_n_floor):
            # Scores grow with the logarithm of the length, so that attention stays as sharp.
            growth = 1 + self.config.log_scaling_alpha * ((positions + 1) / floor).clamp(min=1).log()
            query, relative = ((x * growth[:, None, None]).to(x.dtype) for x in (query, relative))
        return self.attn.attend(query, key, value, relative, self.rel_logits_proj["proj"], sinks).flatten(1)


def separate_projections(weights: Iterable[tuple[str, Tensor]], routed: int) -> Iterator[tuple[str, Tensor]]:
    """Splits stacked experts and alternating rows. Shared experts are numbered after the routed ones."""
    for name, tensor in weights:
        module, _, leaf = name.rpartition(".")
        if module.endswith(".w13_dn"):
            for shard, rows in enumerate((tensor[::2], tensor[1::2])):
                rows.shard_id = shard  # type: ignore[attr-defined]
                yield name.replace(".w13_dn.", ".gate_up_proj."), rows
        elif module.endswith("experts") and (parts := _projections(leaf.removeprefix("shared_"), tensor)):
            first, block = routed * module.endswith(".shared_experts"), module.rpartition(".")[0]
            for part, stacked in parts.items():
                for number, matrix in enumerate(torch.unbind(stacked), first):
                    yield f"{block}.experts.{number}.{part}.weight", matrix
        else:
            yield name, tensor


def _projections(leaf: str, stacked: Tensor) -> dict[str, Tensor]:
    """The publisher's checkpoints have the first two names, and those that transformers saves the others."""
    if leaf == "w13_weight":
        return {"gate_proj": stacked[:, ::2], "up_proj": stacked[:, 1::2]}
    if leaf == "w2_weight":
        return {"down_proj": stacked}
    if leaf == "gate_up_proj":
        return dict(zip(("gate_proj", "up_proj"), stacked.chunk(2, 1), strict=True))
    return {leaf: stacked} if leaf in ("gate_proj", "up_proj", "down_proj") else {}
