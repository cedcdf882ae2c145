"""Says before the model loads whether LoRA may change its experts."""

from __future__ import annotations

from sglang.srt.lora.lora_config import LoRAConfig
from sglang.srt.runtime_context import get_lora

__all__ = ["may_adapt_experts"]

_PROJECTIONS = ("all", "all-linear", "down_proj")


def may_adapt_experts() -> bool:
    """SGLang wraps experts only if the down projection is among its targets."""
    if not (lora := get_lora()).enable_lora:
        return False
    targets = lora.lora_target_modules or [LoRAConfig(it.lora_path).target_modules for it in lora.lora_paths]
    names = [name for each in targets for name in ([each] if isinstance(each, str) else each)]
    return any(name.rpartition(".")[2] in _PROJECTIONS for name in names)
