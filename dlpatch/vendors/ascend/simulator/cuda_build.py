"""Lets torch_npu load beside a CUDA build of torch, which is all that PyPI has for x86-64.

A real host needs the CPU build, in which none of this is in the way.
"""

from __future__ import annotations

import ctypes
import sys
from pathlib import Path
from typing import Any

from wrapt import register_post_import_hook

__all__ = ["hide_cuda"]

#: c10's set of the allocator's options. From torch 2.10 on, it ends a process that registers one twice.
_OPTION_SET = "_ZZN3c1016CachingAllocator26AcceleratorAllocatorConfig14getMutableKeysB5cxx11EvE4keys"
_OPTION_SET_GETTER = "_ZN3c1016CachingAllocator26AcceleratorAllocatorConfig14getMutableKeysB5cxx11Ev"
#: CUDA's allocator and torch_npu's both register these.
_SHARED_OPTIONS = (b"pinned_reserve_segment_size_mb", b"per_process_memory_fraction")


class _Node(ctypes.Structure):
    """The start of an entry in libstdc++'s `unordered_set<string>`."""

    _fields_ = (("next", ctypes.c_void_p), ("text", ctypes.c_void_p))


def hide_cuda(torch_c: Any) -> None:
    """Hides CUDA until torch_npu has loaded. Call it when `torch._C` has been imported."""
    real = torch_c._get_accelerator

    def get_accelerator(*arguments: Any, **keywords: Any) -> Any:
        found = real(*arguments, **keywords)
        return sys.modules["torch"].device("cpu") if found.type == "cuda" else found

    torch_c._get_accelerator = get_accelerator
    register_post_import_hook(lambda _: setattr(torch_c, "_get_accelerator", real), "torch_npu")
    libraries = Path(torch_c.__file__).with_name("lib")
    if (libraries / "libc10_cuda.so").exists():
        _rename_shared_options(ctypes.CDLL(str(libraries / "libc10.so")))


def _rename_shared_options(c10: ctypes.CDLL) -> None:
    if hasattr(c10, _OPTION_SET_GETTER):
        options = ctypes.CFUNCTYPE(ctypes.c_void_p)((_OPTION_SET_GETTER, c10))()
    elif hasattr(c10, _OPTION_SET):
        options = ctypes.addressof(ctypes.c_char.in_dll(c10, _OPTION_SET))
    else:
        return
    # The set begins with its buckets, their count and its first entry.
    address = (ctypes.c_void_p * 3).from_address(options)[2]
    while address:
        node = _Node.from_address(address)
        if ctypes.string_at(node.text) in _SHARED_OPTIONS:
            ctypes.memset(node.text, ord("_"), 1)
        address = node.next
