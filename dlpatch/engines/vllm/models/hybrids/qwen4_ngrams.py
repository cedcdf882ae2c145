"""Qwen4's embeddings of the last few tokens, which some layers add to the residual streams."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from itertools import count, islice
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.layers.linear import ReplicatedLinear
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

from dlpatch.engines.vllm.layers.recurrent.own import CausalConv, History
from dlpatch.engines.vllm.models.hybrids.base import parameter

if TYPE_CHECKING:
    from vllm.config import VllmConfig

__all__ = ["NgramLayer", "StreamNorm"]

# A state is in the model's dtype, and each dtype holds one byte of a token's id exactly.
_PLACES = (1, 1 << 8, 1 << 16)


def _primes(first: int) -> Iterator[int]:
    return (n for n in count(max(first, 2)) if all(n % factor for factor in range(2, math.isqrt(n) + 1)))


class StreamNorm(nn.Module):
    """Normalises each stream of [tokens, streams, size]. The weight is its distance from one."""

    def __init__(self, config: Any) -> None:
        super().__init__()
        self.weight = parameter(config.hc_count * config.hidden_size)
        self.norm = RMSNorm(config.hidden_size, eps=config.rms_norm_eps, has_weight=False)

    def forward(self, streams: Tensor) -> Any:
        normed = self.norm(streams)
        return normed + normed * self.weight.view(streams.shape[1:])


class ShardedTable(VocabParallelEmbedding):
    """A table that the checkpoint holds in parts of equal length, but for the last."""

    def __init__(self, rows: int, size: int, parts: int) -> None:
        super().__init__(rows, size)
        self._rows_of_a_part = -(-rows // parts)

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> Iterator[str]:
        start, stop = self.shard_indices.org_vocab_start_index, self.shard_indices.org_vocab_end_index
        for name, tensor in weights:
            first = 0 if name == "weight" else int(name.split(".")[0].removeprefix("shard_"))
            first *= self._rows_of_a_part
            begin, end = max(first, start), min(first + len(tensor), stop)
            if begin < end:
                self.weight.data[begin - start : end - start].copy_(tensor[begin - first : end - first])
            self.weight.data[stop - start :].zero_()
            yield "weight"


class NgramEmbedding(nn.Module):
    """Each head hashes the last two or more tokens into a table whose length is a prime of its own."""

    places: Tensor

    def __init__(self, config: Any, number: int, prefix: str) -> None:
        super().__init__()
        self._length, heads = config.ngram_size, (config.ngram_size - 1) * config.heads_per_ngram
        self._end = config.eos_token_id[0] if isinstance(config.eos_token_id, list) else config.eos_token_id
        rows = sum(islice(_primes(config.ngram_vocab_size_base), number * heads, (number + 1) * heads))
        rows += -rows % config.make_ngram_vocab_size_divisible_by
        self.ngram_embedding = ShardedTable(rows, config.ple_embed_dim // heads, config.split_ngram_parts)
        self.layer_multipliers = parameter(self._length, dtype=torch.int64)
        self.ngram_heads_vocab_sizes = parameter(heads, dtype=torch.int64)
        self.ngram_heads_offsets = parameter(heads, dtype=torch.int64)
        self.history = History(len(_PLACES), self._length, prefix)
        self.register_buffer("places", torch.tensor(_PLACES), persistent=False)

    def forward(self, input_ids: Tensor, dtype: torch.dtype) -> Any:
        # Ids are kept plus one, so that the zeros before a sequence are no token.
        digits = (input_ids[:, None] + 1) // self.places % _PLACES[1]
        own, *earlier = ((self.history(digits.to(dtype)).long() * self.places).sum(-1) - 1).flip(1).unbind(1)
        mixed, has_ended, hashes = (
            own * self.layer_multipliers[0],
            torch.zeros_like(own, dtype=torch.bool),
            [],
        )
        for ids, multiplier in zip(earlier, self.layer_multipliers[1:], strict=True):
            # An n-gram does not reach back beyond the end of a text.
            has_ended = has_ended | (ids < 0) | (ids == self._end)
            mixed = mixed ^ (ids.masked_fill(has_ended, self._end) * multiplier)
            hashes.append(mixed)
        rows = torch.stack(hashes, 1)[..., None] % self.ngram_heads_vocab_sizes.view(len(hashes), -1)
        rows = rows.flatten(1) + self.ngram_heads_offsets
        return self.ngram_embedding(rows.flatten()).view(len(rows), -1)


class DilatedConv(CausalConv):
    def __init__(self, channels: int, taps: int, dilation: int, prefix: str) -> None:
        super().__init__(channels, (taps - 1) * dilation + 1, prefix, silu=True)
        self.weight, self._gap = parameter(channels, 1, taps), dilation - 1

    def forward(self, x: Tensor) -> Tensor:
        spread = functional.pad(self.weight[..., None], (self._gap, 0)).flatten(1)
        return self.convolve(x, spread[:, self._gap :].contiguous())


class NgramLayer(nn.Module):
    def __init__(self, vllm_config: VllmConfig, number: int, prefix: str) -> None:
        super().__init__()
        config = vllm_config.model_config.hf_text_config
        inputs, width = config.ple_embed_dim, config.hc_count * config.hidden_size
        options = {"bias": False, "quant_config": vllm_config.quant_config, "return_bias": False}
        self.ple_embedding = NgramEmbedding(config, number, f"{prefix}.tokens")
        self.key_proj = ReplicatedLinear(inputs, width, prefix=f"{prefix}.key_proj", **options)
        self.value_proj = ReplicatedLinear(
            inputs, config.hidden_size, prefix=f"{prefix}.value_proj", **options
        )
        self.norm_key, self.norm_query, self.norm_conv = (StreamNorm(config) for _ in range(3))
        self.conv1d = DilatedConv(width, config.ple_conv_kernel_size, config.ngram_size, f"{prefix}.conv1d")

    def forward(self, streams: Tensor, input_ids: Tensor) -> Any:
        embedded = self.ple_embedding(input_ids, streams.dtype)
        key = self.norm_key(self.key_proj(embedded).view(streams.shape))
        score = (key * self.norm_query(streams)).sum(-1, keepdim=True) * streams.shape[-1] ** -0.5
        gate = (score.abs().clamp(min=1e-6).sqrt() * score.sign()).sigmoid()
        value = gate * self.value_proj(embedded)[:, None]
        return value + self.conv1d(self.norm_conv(value).flatten(1)).view(value.shape)
