"""Switches off SGLang's built-in NPU backend, which needs sgl_kernel_npu, and supplies what 310P lacks."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from dlpatch.packs.pack import Pack
from dlpatch.vendors.ascend.workarounds.collectives import declare_collectives

pack = Pack("ascend_sglang", engine="sglang")
declare_collectives(pack)

_REMOVE_WHEN = "SGLang leaves its NPU backend off when an out-of-tree platform drives the device."


@pack.replace(
    "sglang.srt.utils:is_npu",
    independent="It only probes the device.",
    vendors=["ascend"],
    reason="SGLang takes any torch.npu as the sign to import sgl_kernel_npu throughout its layers.",
    remove_when=_REMOVE_WHEN,
)
def no_npu_backend() -> bool:
    return False


@pack.replace(
    "sglang.srt.arg_groups.platform_hook:handle_npu_backends",
    independent="It only serves SGLang's own NPU backend.",
    vendors=["ascend"],
    reason="For the device npu, SGLang chooses the attention backend and cache of its own NPU backend.",
    remove_when=_REMOVE_WHEN,
)
def no_npu_defaults(server_args: Any) -> None:
    return None


_NO_INDEX_FILL = "310P has no index_fill, which SGLang's penalties and its pools of memory call."
_HAS_INDEX_FILL = "CANN builds aclnnIndexFill for 310P."


@pack.wrap(
    "torch:Tensor.index_fill_", requires={"chip": "310P"}, reason=_NO_INDEX_FILL, remove_when=_HAS_INDEX_FILL
)
def fill_by_putting(original: Callable[..., Any], self: Any, *args: Any, **kwargs: Any) -> Any:
    return _fill(self, *args, **kwargs) if self.device.type == "npu" else original(self, *args, **kwargs)


@pack.wrap(
    "torch:Tensor.index_fill", requires={"chip": "310P"}, reason=_NO_INDEX_FILL, remove_when=_HAS_INDEX_FILL
)
def fill_a_copy_by_putting(original: Callable[..., Any], self: Any, *args: Any, **kwargs: Any) -> Any:
    if self.device.type != "npu":
        return original(self, *args, **kwargs)
    return _fill(self.clone(), *args, **kwargs)


def _fill(tensor: Any, dim: int, index: Any, value: Any) -> Any:
    # A number would be copied from the host, which waits for the device.
    tensor.movedim(dim, 0).index_put_((index,), tensor.new_empty(()).fill_(value))
    return tensor
