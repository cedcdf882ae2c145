"""Caches whose rows carry their own factors."""

from __future__ import annotations

from functools import cache, cached_property

from torch import Tensor

from dlpatch.kernels import contracts
from dlpatch.kernels.ops.rounded.formats import FORMATS, FormatName
from dlpatch.vendors.cpu.kernels.attention import pages
from dlpatch.vendors.cpu.launch import Kernel

__all__ = ["KERNELS"]

# As in native/runtime/launch.h.
_LONGEST_ROW = 1024


@cache
def _kernel(name: FormatName, window: int) -> Kernel:
    kind = FORMATS[name]
    return Kernel(
        "expand_cache", has_factors=kind.has_factors, is_turned=kind.is_turned, sliding_window=window
    )


class ExpandCache(contracts.ExpandCache):
    obeys_tree_mask = True

    @classmethod
    def unsupported(cls, spec: contracts.RoundedSpec) -> str | None:
        return f"it takes rows of up to {_LONGEST_ROW} values" if spec.size > _LONGEST_ROW else None

    @cached_property
    def _tables(self) -> Tensor:
        return FORMATS[self.spec.format].tables().contiguous()

    def __call__(self, cache: Tensor, plain: Tensor, batch: contracts.Batch) -> None:
        kernel = _kernel(self.spec.format, self.window(batch))
        kernel.run(plain=plain, cache=cache, tables=self._tables, slots=batch.slots, **pages(batch))


KERNELS = (ExpandCache,)
