"""The settings of torch_npu's allocator and of HCCL that serving needs. A user's own value always wins."""

from __future__ import annotations

from collections.abc import Mapping

from dlpatch.vendors.ascend.affinity import AFFINITY_VARIABLE
from dlpatch.vendors.ascend.chips import A2, A3, Chip

__all__ = ["variables"]

_ANY_ALLOCATOR = "PYTORCH_ALLOC_CONF"
_A2_DEVICES_IN_A_FRAME = 8


def variables(chip: Chip, devices: int, environment: Mapping[str, str]) -> dict[str, str | None]:
    """Returns the defaults for a host with that many devices, as `Vendor.variables` describes them."""
    # An A2 server of 16 devices has two frames, and the vector cores cannot talk across them.
    reduces_on_vector_cores = chip is A3 or (chip is A2 and devices <= _A2_DEVICES_IN_A_FRAME)
    return {
        # Batches of ever new sizes fragment fixed segments. torch_npu refuses to see both variables.
        "PYTORCH_NPU_ALLOC_CONF": None if _ANY_ALLOCATOR in environment else "expandable_segments:True",
        _ANY_ALLOCATOR: None,
        # In HCCL's default modes, the collectives of each graph use up streams or AI CPU cores.
        "HCCL_OP_EXPANSION_MODE": "AIV" if reduces_on_vector_cores else None,
        # It bounds the all-to-all ops, and must be the same in a rank that Ray starts.
        "HCCL_BUFFSIZE": None,
        AFFINITY_VARIABLE: None,
    }
