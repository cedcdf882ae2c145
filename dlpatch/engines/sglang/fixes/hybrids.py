"""Patches for the places where SGLang's models with states or sinks differ from transformers'."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from dlpatch.engines.sglang.compat import RECURRENT_RELEASES
from dlpatch.engines.sglang.pack import models_of, pack

if TYPE_CHECKING:
    from sglang.srt.models.mimo_v2 import MiMoV2ForCausalLM

_AGREES = "SGLang's model agrees with transformers'."
_DENSE_AS_EXPERTS = re.compile(r"\.block_sparse_moe\.(?=(gate|up|down)_proj\.)")


@pack.wrap(
    "sglang.srt.models.kimi_linear:KimiLinearForCausalLM.load_weights",
    feature=models_of("kimi_linear"),
    reason="transformers saves the dense layers under the name of the mixtures of experts.",
    remove_when="SGLang takes both names.",
)
def kimi_linear_dense_names(
    original: Callable[..., Any], self: Any, weights: Iterable[tuple[str, Any]]
) -> Any:
    return original(self, ((_DENSE_AS_EXPERTS.sub(".mlp.", name), tensor) for name, tensor in weights))


@pack.wrap(
    "sglang.srt.models.mimo_v2:MiMoV2ForCausalLM.__init__",
    feature=models_of("mimo_v2"),
    reason="It ignores `routed_scaling_factor`. It also folds the scale of the values into a weight after "
    "each load, which misses a quantised weight and repeats itself in a partial update.",
    remove_when=_AGREES,
)
def mimo_v2_scales(original: Callable[..., None], self: MiMoV2ForCausalLM, *args: Any, **kwargs: Any) -> None:
    from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE

    original(self, *args, **kwargs)
    vars(self)["_fold_attention_value_scale_into_o_proj"] = lambda: None
    for experts in (module for module in self.modules() if isinstance(module, FusedMoE)):
        experts.moe_runner_config.routed_scaling_factor = getattr(self.config, "routed_scaling_factor", None)


@pack.wrap(
    "sglang.srt.models.minicpmv:MiniCPMV.__setattr__",
    versions=RECURRENT_RELEASES,
    feature=models_of("minicpmv"),
    reason="It passes a wrapper of its own loader on to the model inside it, which its loader then calls.",
    remove_when="MiniCPM-V's entry class is the model itself.",
)
def minicpm_v_loader(original: Callable[..., None], self: Any, name: str, value: Any) -> None:
    (object.__setattr__ if name == "load_weights" else original)(self, name, value)
