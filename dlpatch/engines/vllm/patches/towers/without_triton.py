"""Keeps vLLM's towers on their own torch code where the vendor has no Triton."""

from __future__ import annotations

from dlpatch.engines.shared.conditions import WITHOUT_TRITON
from dlpatch.engines.vllm.pack import OWN_RUNNER, models_of, pack

__all__ = ["MODULES"]

#: The files of these towers, and the releases that have them.
MODULES = {"qwen3_vl": OWN_RUNNER, "kimi_k25_vit": OWN_RUNNER, "cohere_compass": OWN_RUNNER}


def _declare(module: str, versions: str) -> None:
    def without_triton(original: bool) -> bool:
        return False

    without_triton.__name__ = without_triton.__qualname__ = f"{module}_without_triton"
    pack.build(
        f"vllm.model_executor.models.{module}:HAS_TRITON",
        versions=versions,
        requires=WITHOUT_TRITON,
        feature=models_of(module),
        independent="It only says whether Triton is installed.",
        reason="The tower launches a Triton kernel wherever Triton is installed, even for another device.",
        remove_when="vLLM asks the platform whether it runs Triton kernels.",
    )(without_triton)


for _module, _versions in MODULES.items():
    _declare(_module, _versions)
