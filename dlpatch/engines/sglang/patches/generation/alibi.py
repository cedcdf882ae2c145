"""Gives Baichuan-13B, which is SGLang's only model with ALiBi, the op for it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from dlpatch.engines.sglang.pack import models_of, pack


@pack.wrap(
    "sglang.srt.models.baichuan:BaiChuanAttention.__init__",
    feature=models_of("baichuan"),
    reason="It makes the slopes in bfloat16, and only one backend of SGLang is given them.",
    remove_when="SGLang's attention layer takes slopes.",
)
def alibi_slopes(original: Callable[..., None], self: Any, *args: Any, **kwargs: Any) -> None:
    import torch

    original(self, *args, **kwargs | {"dtype": torch.float32})
    if self.position_embedding == "ALIBI":
        vars(self.attn)["dlpatch_slopes"] = self.alibi_slopes
