"""What a checkpoint says about a quantised KV cache."""

from __future__ import annotations

from dlpatch.checkpoints.description import Description
from dlpatch.checkpoints.files import Files

__all__ = ["CACHE_KEYS", "CacheQuantisation"]

#: The keys of ModelSlim's description that speak of the cache.
CACHE_KEYS = ("kv_cache_type", "kv_quant_type", "fa_quant_type")


class CacheQuantisation:
    def __init__(self, description: Description, files: Files) -> None:
        #: The tensors that belong to the cache. An engine's loader does not get them.
        self.tensors: set[str] = set()
        for key in (*CACHE_KEYS, "kv_cache_scheme"):
            if description.settings.get(key):
                description.refuse(f"a quantised KV cache ({key})")
