"""Patches for expert load balancing, for the record of the experts' load, and for routed experts."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from dlpatch.engines.sglang.pack import pack
from dlpatch.engines.sglang.ranks.settings import RELEASES
from dlpatch.engines.shared import active
from dlpatch.engines.shared.overrides import overridden

if TYPE_CHECKING:
    from sglang.srt.eplb.expert_location_updater import ExpertLocationUpdater

_EPLB = "sglang.srt.eplb"
_ASKS_TORCH = "It asks torch for the device's module, and the host's lacks what it calls."
_ASKS_PLATFORM = "SGLang asks its platform."


def _view() -> Any:
    from dlpatch.engines.sglang.ranks.views import BalancingView

    return BalancingView(active.context())


@pack.build(
    f"{_EPLB}.expert_distribution:torch", versions=RELEASES, reason=_ASKS_TORCH, remove_when=_ASKS_PLATFORM
)
def recorder_on_any_device(original: Any) -> Any:
    return _view()


@pack.build(
    f"{_EPLB}.expert_location_updater:torch",
    versions=RELEASES,
    reason=_ASKS_TORCH,
    remove_when=_ASKS_PLATFORM,
)
def mover_on_any_device(original: Any) -> Any:
    return _view()


@pack.wrap(
    f"{_EPLB}.expert_distribution:_SinglePassGatherer.init_new",
    versions=RELEASES,
    reason="Where tokens are exchanged, SGLang takes the load from DeepEP. The router counts it exactly.",
    remove_when="A platform can register a dispatcher of tokens.",
)
def count_at_the_router(original: Callable[..., Any], expert_location_metadata: Any, rank: int) -> Any:
    from sglang.srt.eplb.expert_distribution import _SelectExpertsSinglePassGatherer
    from sglang.srt.runtime_context import get_exec

    if get_exec().moe.expert_distribution_recorder_mode == "per_token":
        return original(expert_location_metadata, rank)
    return _SelectExpertsSinglePassGatherer(expert_location_metadata, rank)


@pack.wrap(
    f"{_EPLB}.eplb_manager:update_expert_location_with_recovery",
    versions=RELEASES,
    reason="SGLang moves the parameters that it noted once, but the kernels may read packed ones, or have "
    "rearranged them.",
    remove_when="SGLang asks each layer's method for its experts' tensors, before each move.",
)
def move_what_kernels_read(
    original: Callable[..., None],
    *,
    expert_location_updater: ExpertLocationUpdater,
    model: Any,
    **kwargs: Any,
) -> None:
    from dlpatch.engines.sglang.ranks.balancing import expert_rows
    from dlpatch.kernels.layouts import restore_layouts

    update = expert_location_updater.update

    def move(noted: object, *args: Any, **kwargs: Any) -> Any:
        if restore_layouts():
            active.context().clear_graphs()
        return update(expert_rows(model), *args, **kwargs)

    with overridden(expert_location_updater, "update", move):
        original(expert_location_updater=expert_location_updater, model=model, **kwargs)


@pack.wrap(
    "sglang.srt.state_capturer.base:BaseHostCache.__init__",
    versions=RELEASES,
    reason="SGLang registers the memory for routed experts with CUDA, though only the host writes to it.",
    remove_when="SGLang asks its platform for pinned memory.",
)
def routed_experts_in_plain_memory(
    original: Callable[..., None], self: Any, *args: Any, **kwargs: Any
) -> None:
    import torch
    from sglang.srt.state_capturer import base

    def allocate(dims: tuple[int, ...], dtype: torch.dtype, **unused: Any) -> torch.Tensor:
        return torch.empty(dims, dtype=dtype, device="cpu")

    with overridden(base, "ALLOC_MEMORY_FUNCS", defaultdict(lambda: allocate)):
        original(self, *args, **kwargs)
