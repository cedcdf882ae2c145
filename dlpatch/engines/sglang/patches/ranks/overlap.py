"""Patches for two-batch overlap, and for sequence parallelism. Both cut a step's tokens into parts."""

from __future__ import annotations

import copy
from collections.abc import Callable
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from dlpatch.engines.sglang.pack import pack
from dlpatch.engines.sglang.ranks.settings import RELEASES
from dlpatch.engines.sglang.support import SUPPORT
from dlpatch.engines.shared.overrides import overridden

if TYPE_CHECKING:
    from sglang.srt.model_executor.forward_batch_info import ForwardBatch

_OVERLAP = "sglang.srt.batch_overlap"
_OWN_DISPATCHER = "A platform can register a dispatcher of tokens."


@pack.wrap(
    "sglang.srt.layers.attention.tbo_backend:TboAttnBackend.init_new",
    versions=RELEASES,
    reason="SGLang builds a backend for each half too, and each of the adapter's would allocate the cache.",
    remove_when="An attention backend can choose each layer's cache.",
)
def halves_share_the_cache(original: Callable[..., Any], cls: type, creator: Callable[[], Any]) -> Any:
    whole = creator()
    if whole.length_scaling:
        SUPPORT.refuse("two-batch overlap with angles that depend on a prompt's length", "Leave it out.")
    backends = iter([whole, copy.copy(whole), copy.copy(whole)])
    return original(cls, lambda: next(backends))


@pack.wrap(
    f"{_OVERLAP}.two_batch_overlap:TboForwardBatchPreparer.prepare",
    versions=RELEASES,
    reason="`dispatch` needs every rank's number of tokens, and each rank cuts its step by itself.",
    remove_when=_OWN_DISPATCHER,
)
def tell_the_halves_sizes(
    original: Callable[..., None], cls: type, batch: ForwardBatch, is_draft_worker: bool = False
) -> None:
    original(cls, batch, is_draft_worker)
    if not batch.tbo_children:
        return
    import torch
    from sglang.srt.runtime_context import get_parallel

    ranks = get_parallel()
    sizes = torch.zeros(2, ranks.attn_dp_size, dtype=torch.int64, device="cpu")
    sizes[:, ranks.attn_dp_rank] = sizes.new_tensor([half.tbo_padded_len for half in batch.tbo_children])
    if ranks.attn_dp_size > 1:
        torch.distributed.all_reduce(sizes, torch.distributed.ReduceOp.MAX, group=ranks.tp_group.cpu_group)
    for half, counts in zip(batch.tbo_children, sizes.tolist(), strict=True):
        half.global_num_tokens_cpu = counts


@pack.wrap(
    f"{_OVERLAP}.operations_strategy:OperationsStrategy.init_new_tbo",
    versions=RELEASES,
    reason="For a prefill, SGLang divides a GPU's multiprocessors between DeepEP and DeepGEMM.",
    remove_when=_OWN_DISPATCHER,
)
def overlap_on_the_whole_device(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    from sglang.srt.batch_overlap import operations_strategy as module

    unknown = SimpleNamespace(multi_processor_count=None)
    view = SimpleNamespace(cuda=SimpleNamespace(get_device_properties=lambda device: unknown))
    # SGLang leaves AMD's devices whole.
    with overridden(module, "torch", view), overridden(module, "_is_hip", True):
        return original(*args, **kwargs)


@pack.replace(
    "sglang.srt.layers.layernorm_sp:sp_fused_matmul_eligible",
    versions=RELEASES,
    independent="It only chooses among the fused kernels of other devices.",
    reason="SGLang would fuse a product with its collective, in CUDA's symmetric memory.",
    remove_when="SGLang asks its platform whether it has symmetric memory.",
)
def no_fused_collectives(linear: Any) -> bool:
    return False
