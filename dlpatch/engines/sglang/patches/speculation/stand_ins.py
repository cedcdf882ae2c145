"""Puts plain torch in place of the CUDA and Triton kernels that SGLang's speculative workers launch."""

from __future__ import annotations

import pkgutil
from typing import Any

from dlpatch.engines.sglang.pack import pack
from dlpatch.engines.sglang.speculation.settings import RELEASES, SPECULATION

_KERNELS = "sglang.kernels.ops.speculative"
_ALLOCATION = "sglang.srt.mem_cache.allocation"


def _stand_in(target: str, stand_in: str) -> None:
    def load(original: Any) -> Any:
        return pkgutil.resolve_name(f"dlpatch.engines.sglang.speculation.{stand_in}")

    pack.build(
        target,
        name=f"stand_in_{stand_in.partition(':')[2]}",
        versions=RELEASES,
        feature=SPECULATION,
        reason="It launches a CUDA or Triton kernel.",
        remove_when="SGLang has a torch path for it on an out-of-tree platform.",
    )(load)


_stand_in(f"{_KERNELS}.spec_tree:build_tree_kernel_efficient_func", "trees:build_tree")
_stand_in(f"{_KERNELS}.reconstruct_tree:reconstruct_indices_from_tree_mask_func", "trees:index_tree")
_stand_in(f"{_KERNELS}.cache_locs:assign_draft_cache_locs_contiguous_func", "slots:draft_slots")
_stand_in(f"{_KERNELS}.eagle:fill_bonus_tokens_func", "slots:bonus_tokens")
_stand_in(f"{_KERNELS}.gather_spec_extras:gather_spec_extras", "slots:relayed")
_stand_in(f"{_ALLOCATION}:get_last_loc", "slots:last_slots")
_stand_in(f"{_ALLOCATION}:assign_req_to_token_pool_func", "slots:note_slots")
