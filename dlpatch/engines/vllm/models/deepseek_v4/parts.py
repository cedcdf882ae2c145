"""Small layers of DeepSeek-V4 that vLLM has only on Triton or CUDA."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase

from dlpatch.engines.shared import active
from dlpatch.engines.shared.layers.attention import CacheRow
from dlpatch.engines.shared.layers.compressed import once
from dlpatch.engines.vllm.layers.attention import Backend
from dlpatch.kernels import contracts

if TYPE_CHECKING:
    from vllm.config import VllmConfig

__all__ = ["Caches", "HyperHead", "HyperRead", "HyperWrite", "TrailingRotary"]


class Caches(nn.Module, AttentionLayerBase):
    """The caches of a layer that share a block table. With a window, they keep only that many tokens."""

    kv_cache: tuple[Tensor, ...]

    def __init__(self, vllm_config: VllmConfig, name: str, window: int | None = None) -> None:
        super().__init__()
        self._layers, self._name = vllm_config.compilation_config.static_forward_context, name
        self.dlpatch_cache_rows: tuple[CacheRow, ...] = ()
        self.dlpatch_window = window

    def add(self, row: CacheRow) -> int:
        """Asks for one more cache, and returns its index in `kv_cache`."""
        self._layers[self._name] = self
        self.dlpatch_cache_rows += (row,)
        return len(self.dlpatch_cache_rows) - 1

    def get_attn_backend(self) -> type[Backend]:
        return Backend

    def get_kv_cache_config(self, vllm_config: VllmConfig) -> None:
        """Returns nothing, because the runner describes the caches by their rows."""


class TrailingRotary(nn.Module):
    """Rotates the end of each head of x [tokens, heads, dim], by the positions of the step."""

    def __init__(self, config: Any, kind: str, dtype: torch.dtype) -> None:
        from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

        super().__init__()
        parameters, size = config.rope_parameters[kind], config.qk_rope_head_dim
        with torch.device("cpu"):
            frequencies, self._gain = (
                parameters["rope_theta"] ** -(torch.arange(0, size, 2).float() / size),
                1.0,
            )
            if parameters["rope_type"] != "default":
                frequencies, self._gain = ROPE_INIT_FUNCTIONS[parameters["rope_type"]](
                    config, layer_type=kind
                )
        self.register_buffer(
            "_frequencies", frequencies.to(active.context().device.torch_device), persistent=False
        )
        spec = contracts.RotarySpec(dtype=dtype, head_dim=size, rotary_dim=size, interleaved=True)
        self._kind, self._size, self._rotate = kind, size, active.context().build(contracts.Rotary, spec)

    def forward(self, x: Tensor, shift: int = 0, is_inverse: bool = False) -> Tensor:
        batch = get_forward_context().attn_metadata

        def angles() -> tuple[Tensor, Tensor]:
            turns = (batch.device_positions + shift).float()[:, None] * self._frequencies
            return turns.cos() * self._gain, turns.sin() * (-self._gain if is_inverse else self._gain)

        cos, sin = once(batch, (TrailingRotary, self._kind, shift, is_inverse), angles)
        end = x[..., -self._size :]
        # The op takes a key as well.
        rotated, _ = self._rotate(end, end[:, :1].clone(), cos, sin)
        return torch.cat((x[..., : -self._size], rotated), -1)


def _mix(x: Tensor, *weights: Tensor, norm_eps: float, eps: float, rounds: int) -> tuple[Tensor, ...]:
    _, streams, size = x.shape
    spec = contracts.HyperMixSpec(
        dtype=x.dtype, streams=streams, size=size, norm_eps=norm_eps, eps=eps, rounds=rounds
    )
    return active.context().build(contracts.HyperMix, spec)(x, *weights)


class HyperRead(nn.Module):
    """Gives a block its input, and what `HyperWrite` needs afterwards."""

    def forward(
        self,
        residual: Tensor,
        fn: Tensor,
        hc_scale: Tensor,
        hc_base: Tensor,
        rms_eps: float,
        hc_pre_eps: float,
        hc_sinkhorn_eps: float,
        hc_post_mult_value: float,
        sinkhorn_repeat: int,
    ) -> tuple[Tensor, Tensor, Tensor]:
        assert (hc_sinkhorn_eps, hc_post_mult_value) == (hc_pre_eps, 2), "The op has no other constants."
        x, shares, mix = _mix(
            residual, fn, hc_scale, hc_base, norm_eps=rms_eps, eps=hc_pre_eps, rounds=sinkhorn_repeat
        )
        return shares, mix, x


class HyperWrite(nn.Module):
    """Mixes the streams, and adds a block's output to them."""

    def forward(self, x: Tensor, residual: Tensor, shares: Tensor, mix: Tensor) -> Tensor:
        return torch.addcmul(mix.mT @ residual.float(), shares[..., None], x[:, None].float()).to(x.dtype)


class HyperHead(nn.Module):
    """Joins the streams after the last layer."""

    def forward(
        self, x: Tensor, weight: Tensor, scale: Tensor, base: Tensor, norm_eps: float, eps: float
    ) -> Tensor:
        return _mix(x, weight, scale, base, norm_eps=norm_eps, eps=eps, rounds=0)[0]
