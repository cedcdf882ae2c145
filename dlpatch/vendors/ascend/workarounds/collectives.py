"""What every engine needs of torch.distributed on 310P, whose HCCL lacks two collectives."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from dlpatch.packs.pack import Pack

__all__ = ["broadcast_by_gathering", "declare_collectives", "reduce_int64_by_gathering"]


def broadcast_by_gathering(original: Callable[..., Any], tensor: Any, *args: Any, **kwargs: Any) -> Any:
    if tensor.device.type != "npu":
        return original(tensor, *args, **kwargs)
    from torch import distributed

    call = dict(zip(("src", "group", "async_op", "group_src"), args, strict=False), **kwargs)
    group, source = call.get("group"), call.get("group_src")
    if distributed.get_rank(group) < 0:
        return None
    if source is None:
        source = distributed.get_process_group_ranks(group or distributed.group.WORLD).index(call["src"])
    gathered, work = _gathered(tensor, group)
    tensor.copy_(gathered[source])
    return work if call.get("async_op") else None


def reduce_int64_by_gathering(original: Callable[..., Any], tensor: Any, *args: Any, **kwargs: Any) -> Any:
    import torch
    from torch import distributed

    call = dict(zip(("op", "group", "async_op"), args, strict=False), **kwargs)
    kinds = distributed.ReduceOp
    reductions = [(kinds.SUM, "sum"), (kinds.MAX, "amax"), (kinds.MIN, "amin"), (kinds.PRODUCT, "prod")]
    method = next((name for kind, name in reductions if call.get("op", kinds.SUM) == kind), None)
    is_member = distributed.get_rank(call.get("group")) >= 0
    if tensor.device.type != "npu" or tensor.dtype is not torch.int64 or method is None or not is_member:
        return original(tensor, *args, **kwargs)
    gathered, work = _gathered(tensor, call.get("group"))
    tensor.copy_(getattr(gathered, method)(0))
    return work if call.get("async_op") else None


def _gathered(tensor: Any, group: Any) -> tuple[Any, Any]:
    from torch import distributed

    gathered = tensor.new_empty(distributed.get_world_size(group), *tensor.shape)
    work = distributed.all_gather(list(gathered), tensor.contiguous(), group=group, async_op=True)
    work.wait()
    return gathered, work


def declare_collectives(pack: Pack) -> None:
    """Adds both patches to one engine's pack."""
    pack.wrap(
        "torch.distributed:broadcast",
        requires={"chip": "310P"},
        reason="HCCL on 310P has no broadcast.",
        remove_when="CANN supports HcclBroadcast on 310P.",
    )(broadcast_by_gathering)
    pack.wrap(
        "torch.distributed:all_reduce",
        requires={"chip": "310P"},
        reason="HCCL on 310P cannot reduce int64.",
        remove_when="CANN supports HcclAllReduce of int64 on 310P.",
    )(reduce_int64_by_gathering)
