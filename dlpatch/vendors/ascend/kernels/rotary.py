"""Rotary embedding."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache
from typing import TypeVar, cast

import torch
import torch_npu
from torch import Tensor

from dlpatch.kernels.limits import Limits
from dlpatch.kernels.op import Op
from dlpatch.kernels.ops.rotary import MultimodalRotary, MultimodalRotarySpec, Rotary, RotarySpec
from dlpatch.vendors.ascend.kernels.support import limits, unsupported

__all__ = ["NpuMultimodalRotary", "NpuRotary"]

SpecT = TypeVar("SpecT", bound=RotarySpec)

_MAX_WIDTH = 864
_MAX_HEADS = 255


def _max_heads(spec: RotarySpec) -> int:
    values = limits().max_rotary_values // (2 if spec.dtype is torch.bfloat16 else 1)
    return min(values // spec.rotary_dim, _MAX_HEADS)


class _Rotation:
    """Rotates query and key with one op where their heads fit it, and else with an op for each."""

    def __init__(self, spec: RotarySpec, merge_axes: Callable[[Tensor], Tensor] = lambda x: x) -> None:
        self._spec, self._merge_axes = spec, merge_axes
        self._has_op_for_each = "npu_rotary_mul" in limits().ops
        # The op for both rotates halves, so neighbours must be moved for it.
        self._moves_pairs = spec.interleaved and not self._has_op_for_each
        takes_width = spec.rotary_dim in limits().rotary_widths
        self._max_heads = _max_heads(spec) if takes_width and spec.interleaved == self._moves_pairs else 0
        # All the layers of a step get the same angles.
        self._angles = lru_cache(maxsize=1)(self._widened)

    def serves(self, query: Tensor, key: Tensor) -> bool:
        return self._has_op_for_each or self._fits_one_op(query, key)

    def __call__(self, query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        if not len(query):
            return query, key
        cos, sin = self._angles(cos, sin, torch.get_device_module("npu").is_current_stream_capturing())
        parts = [self._leading(x) for x in (query, key)]
        if self._fits_one_op(query, key):
            parts = torch_npu.npu_apply_rotary_pos_emb(
                parts[0].contiguous(), parts[1].contiguous(), cos, sin, layout="BSND", rotary_mode="half"
            )
        else:
            mode = "interleave" if self._spec.interleaved else "half"
            parts = [torch_npu.npu_rotary_mul(part, cos, sin, mode) for part in parts]
        return self._whole(parts[0], query), self._whole(parts[1], key)

    def _fits_one_op(self, query: Tensor, key: Tensor) -> bool:
        return query.shape[1] + key.shape[1] <= self._max_heads

    def _widened(self, cos: Tensor, sin: Tensor, is_capturing: bool) -> list[Tensor]:
        """Gives each angle to both members of its pair. A graph must not reuse what was made outside it."""
        axis = -1 if self._spec.interleaved and not self._moves_pairs else -2
        narrow = (self._merge_axes(angles).to(self._spec.dtype) for angles in (cos, sin))
        return [torch.stack((x, x), axis).view(1, len(x), 1, -1) for x in narrow]

    def _leading(self, x: Tensor) -> Tensor:
        leading = x[None, ..., : self._spec.rotary_dim]
        return leading.unflatten(-1, (-1, 2)).mT.flatten(-2) if self._moves_pairs else leading

    def _whole(self, rotated: Tensor, x: Tensor) -> Tensor:
        spec = self._spec
        leading = rotated[0].unflatten(-1, (2, -1)).mT.flatten(-2) if self._moves_pairs else rotated[0]
        if spec.rotary_dim < spec.head_dim:
            return torch.cat((leading, x[..., spec.rotary_dim :]), -1)
        # A caller that wants the result in place can then see that it is.
        return x if leading.data_ptr() == x.data_ptr() else leading


class _OnNpu(Op[SpecT]):
    """The first base of both kernels. The second is the contract, whose reference it falls back to."""

    _rotate: _Rotation

    @classmethod
    def unsupported(cls, spec: SpecT) -> str | None:
        width, widths = spec.rotary_dim, limits().rotary_widths
        if "npu_rotary_mul" in limits().ops:
            return unsupported(
                spec, "npu_rotary_mul", (width <= _MAX_WIDTH, f"a rotary size up to {_MAX_WIDTH}")
            )
        return unsupported(
            spec,
            "npu_apply_rotary_pos_emb",
            (width in widths, f"a rotary size of {' or '.join(map(str, widths))}, not {width}"),
            (sum(spec.heads or ()) <= _max_heads(spec), f"at most {_max_heads(spec)} heads of query and key"),
        )

    def __call__(self, query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        if self._rotate.serves(query, key):
            return self._rotate(query, key, cos, sin)
        self.fall_back("npu_apply_rotary_pos_emb takes fewer heads")
        return cast(Rotary, super()).__call__(query, key, cos, sin)


class NpuRotary(_OnNpu[RotarySpec], Rotary):
    def __init__(self, spec: RotarySpec, limits: Limits) -> None:
        super().__init__(spec, limits)
        self._rotate = _Rotation(spec)


class NpuMultimodalRotary(_OnNpu[MultimodalRotarySpec], MultimodalRotary):
    def __init__(self, spec: MultimodalRotarySpec, limits: Limits) -> None:
        super().__init__(spec, limits)
        self._rotate = _Rotation(spec, self.merge_axes)
