"""Spares the device copies that only SGLang's own kernels need."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from dlpatch.engines.sglang.pack import pack

if TYPE_CHECKING:
    from torch import Tensor

_WHY = "It copies query and key out of their projection before their norms. The norm op takes a view."


@pack.wrap(
    "sglang.srt.layers.qk_norm:_reshape_for_qk_norm",
    versions=">=1",
    reason=_WHY,
    remove_when="SGLang makes that copy only for ROCm.",
)
@pack.wrap(
    "sglang.srt.models.utils:_reshape_for_qk_norm",
    versions="<1",
    reason=_WHY,
    remove_when="Releases before 1.0 leave the support window.",
)
def heads_as_view(original: Callable[[Tensor, int], Tensor], x: Tensor, head_dim: int) -> Tensor:
    if x.is_contiguous() or x.shape[-1] % head_dim:
        return original(x, head_dim)
    return x.view(*x.shape[:-1], -1, head_dim)
