"""Runs gpt-oss, whose experts have biases and a clamped activation."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from dlpatch.engines.lmdeploy.pack import models_of, pack
from dlpatch.engines.shared.overrides import overridden

if TYPE_CHECKING:
    from lmdeploy.pytorch.models.gpt_oss import GptOssExperts

_MODEL = "lmdeploy.pytorch.models.gpt_oss"


@pack.wrap(
    f"{_MODEL}:GptOssExperts.__init__",
    feature=models_of("gpt_oss"),
    reason="The backend gets the activation only as a compiled function, whose constants ignore the config.",
    remove_when="The experts' spec names their activation.",
)
def clamp_experts(
    original: Callable[..., None], self: GptOssExperts, config: Any, *args: Any, **kwargs: Any
) -> None:
    original(self, config, *args, **kwargs)
    limit, alpha = getattr(config, "swiglu_limit", self.limit), getattr(config, "swiglu_alpha", self.alpha)
    self.experts.impl.clamping = {"limit": limit, "alpha": alpha, "beta": 1.0, "biased": True}


@pack.wrap(
    "lmdeploy.tokenizer:Tokenizer.__init__",
    reason="Any model of gpt-oss's type is decoded with Harmony's vocabulary, which is downloaded at the "
    "start. A checkpoint with another vocabulary gets wrong text.",
    remove_when="lmdeploy looks at the checkpoint's vocabulary.",
)
def harmony_only_for_its_vocabulary(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    from lmdeploy import tokenizer

    harmony = tokenizer.GptOssTokenizer

    def choose(*given: Any, **named: Any) -> Any:
        own = tokenizer.HuggingFaceTokenizer(*given, **named)
        return harmony(*given, **named) if "<|channel|>" in own.model.get_vocab() else own

    with overridden(tokenizer, "GptOssTokenizer", choose):
        original(*args, **kwargs)


for _method in ("GateupAct._impl", "GptOssTopKRouter.forward"):
    pack.watch(f"{_MODEL}:{_method}", feature=models_of("gpt_oss"), reason="An op computes this instead.")
