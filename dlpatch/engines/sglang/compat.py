"""The differences between SGLang's releases that are no patch of their own, each with its range.

It imports SGLang only inside functions, so that the patch modules can import it.
"""

from __future__ import annotations

from typing import Any

from dlpatch.engines.sglang.support import SUPPORT

__all__ = [
    "SETTING_RELEASES",
    "NamedCachePools",
    "may_have_penalties",
    "num_cached_tokens",
    "runner_ids",
    "setting",
    "skips_chunks",
]

#: The settings of the support table that only some releases have.
SETTING_RELEASES = {
    "attn_dp_size": ">=0.5.22",
    "enable_dp_attention": "<1",
    "enable_paged_experts": ">=0.5.23",
    "enable_pdmux": "<1",
    "enable_watermark": ">=0.5.22",
}


def setting(server_args: Any, name: str) -> Any:
    """Returns a setting's value, or None in a release that lacks it. See `SETTING_RELEASES`."""
    return getattr(server_args, name, None)


def num_cached_tokens(request: Any) -> int:
    """Returns the length of a request's cached prefix. Releases `>=0.5.22,<1` keep it in `prefix_len`."""
    return request.prefix_len if hasattr(request, "prefix_len") else len(request.prefix_indices)


def skips_chunks(request: Any) -> bool:
    """Says whether a prompt's chunks can run without entering the prefix cache. They can in `>=0.5.22`."""
    return hasattr(request, "prefix_len")


def may_have_penalties(sampling_info: Any) -> bool:
    """Says whether a batch may have a penalty or `min_new_tokens`. Only releases `>=1` know for sure."""
    return getattr(sampling_info, "penalties", True) is not None


def runner_ids(runner: Any) -> Any:
    """Returns the object that releases `>=1` expect an attention backend to share with its model runner."""
    return getattr(runner, "runner_ids", None)


class NamedCachePools:
    """The methods by which a platform names SGLang's own cache classes. Releases `<0.5.22` demand them."""

    def get_mha_kv_pool_cls(self) -> Any:
        from sglang.srt.mem_cache.memory_pool import MHATokenToKVPool

        return MHATokenToKVPool

    def get_mla_kv_pool_cls(self) -> Any:
        from sglang.srt.mem_cache.memory_pool import MLATokenToKVPool

        class LatentPool(MLATokenToKVPool):
            # SGLang passes this keyword to a platform's pool, though its own pool does not take it.
            def __init__(self, *args: Any, index_head_dim: int | None = None, **kwargs: Any) -> None:
                if index_head_dim is not None:
                    SUPPORT.require("sparse_attention")
                super().__init__(*args, **kwargs)

        return LatentPool

    def get_paged_allocator_cls(self) -> Any:
        from sglang.srt.mem_cache.allocator.paged import PagedTokenToKVPoolAllocator

        return PagedTokenToKVPoolAllocator
