"""Speculation, diffusion models and MemDecode. Each is a feature that the engine can run without."""

from dlpatch.engines.lmdeploy.pack import pack

__all__ = ["SINCE", "SPECULATION"]

#: The releases that have these features under dlpatch.
SINCE = ">=0.17"
_OWN = "dlpatch.engines.lmdeploy.decoding"

SPECULATION = pack.feature(
    "speculative decoding",
    entries=["lmdeploy.pytorch.spec_decode.spec_agent:SpecModelAgent"],
    code=[f"{_OWN}.history", f"{_OWN}.lengths", f"{__name__}.drafters", f"{__name__}.verification"],
)
