"""mcoplib's ops. Importing its extensions registers them with torch, under vLLM's namespaces."""

import mcoplib._C
import mcoplib._moe_C  # noqa: F401
import torch

__all__ = ["cache_ops", "moe_ops", "ops"]

ops = torch.ops._C
cache_ops = torch.ops._C_cache_ops
moe_ops = torch.ops._moe_C
