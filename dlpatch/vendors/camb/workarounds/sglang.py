"""Switches off SGLang's built-in MLU backend while dlpatch drives the device."""

from dlpatch.packs.pack import Pack

pack = Pack("camb_sglang", engine="sglang")


@pack.replace(
    "sglang.srt.utils:is_mlu",
    independent="It only probes the device.",
    versions=">=1.0",
    vendors=["camb"],
    reason="Where torch sees an MLU, SGLang's layers and batches take the paths of its own MLU backend.",
    remove_when="SGLang leaves its MLU backend off when an out-of-tree platform drives the device.",
)
def no_mlu_backend() -> bool:
    return False
