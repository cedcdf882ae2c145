"""Speculation, diffusion models and MemDecode. Each is a feature that the engine can run without."""

from dlpatch.engines.lmdeploy.pack import pack

__all__ = ["DIFFUSION", "MEMDECODE", "SINCE", "SPECULATION"]

#: The releases that have these features under dlpatch.
SINCE = ">=0.17"
_OWN = "dlpatch.engines.lmdeploy.decoding"

SPECULATION = pack.feature(
    "speculative decoding",
    entries=["lmdeploy.pytorch.spec_decode.spec_agent:SpecModelAgent"],
    code=[f"{_OWN}.history", f"{_OWN}.lengths", f"{__name__}.drafters", f"{__name__}.verification"],
)
DIFFUSION = pack.feature(
    "diffusion models",
    entries=["lmdeploy.pytorch.strategies.dllm:DLLMStrategyFactory"],
    code=[f"{__name__}.diffusion"],
)
MEMDECODE = pack.feature(
    "MemDecode",
    entries=["lmdeploy.pytorch.memdecode.agent:MemDecodeAgent"],
    code=[f"{_OWN}.scalars", f"{__name__}.memory_model"],
)
