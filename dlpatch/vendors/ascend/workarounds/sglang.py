"""Switches off SGLang's built-in NPU backend, which needs sgl_kernel_npu, while dlpatch drives the device."""

from __future__ import annotations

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
