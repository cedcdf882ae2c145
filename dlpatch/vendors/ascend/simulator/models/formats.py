"""The cast to NZ. The values keep their order here, so whatever would meet the tiles on a card is refused."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from dlpatch.errors import SimulatorError
from dlpatch.vendors.ascend.simulator.host_memory import is_nz, nz_storages
from dlpatch.vendors.ascend.simulator.machine import Machine

__all__ = ["install"]

_ND, _NZ = 2, 29
_BACKENDS = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)


def install(machine: Machine, aten: torch.library.Library, npu: torch.library.Library) -> None:
    def cast(keys: Any, tensor: Tensor, layout: int, **options: Any) -> Tensor:
        if layout not in (_ND, _NZ) or any(value is not None for value in options.values()):
            raise SimulatorError(f"a cast to the format {layout} with {options}, which it has no model of")
        if is_nz(tensor) == (layout == _NZ):
            return tensor
        if layout == _NZ and (tensor.dim() < 2 or not tensor.is_contiguous()):
            raise SimulatorError("a cast to NZ of a tensor that is not a contiguous matrix")
        # torch_npu decides on the size, and on whether the format is allowed.
        result: Tensor = torch.ops.npu.empty_with_format(
            tensor.shape, dtype=tensor.dtype, device=tensor.device, acl_format=layout
        ).copy_(tensor)
        if torch.ops.npu.get_npu_format(result) == _NZ:
            nz_storages.add(result.untyped_storage())
        machine.counts.add_op("npu_format_cast")
        return result

    def cast_in_place(keys: Any, tensor: Tensor, layout: int, **options: Any) -> Tensor:
        result = cast(keys, tensor, layout, **options)
        return tensor if result is tensor else tensor.set_(result)  # type: ignore[call-overload]

    def view_storage(keys: Any, tensor: Tensor, storage: Any) -> Any:
        storage = getattr(storage, "_untyped_storage", storage)
        if storage in nz_storages:
            raise SimulatorError(
                "a view of the bytes of a tensor in NZ, for which torch_npu forgets the format"
            )
        return torch.ops.aten.set_.source_Storage.redispatch(keys & _BACKENDS, tensor, storage)

    npu.impl("npu_format_cast", cast, "BackendSelect", with_keyset=True)
    npu.impl("npu_format_cast_.acl_format", cast_in_place, "BackendSelect", with_keyset=True)
    aten.impl("set_.source_Storage", view_storage, "BackendSelect", with_keyset=True)
