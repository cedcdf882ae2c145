"""Patches that let SGLang's speculative workers start without CUDA."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from dlpatch.engines.sglang.pack import pack
from dlpatch.engines.sglang.speculation.settings import RELEASES, SPECULATION
from dlpatch.engines.shared import active
from dlpatch.engines.shared.overrides import overridden

if TYPE_CHECKING:
    from sglang.srt.speculative.spec_info import SpeculativeAlgorithm

_FOR_DRAFTS: dict[str, Any] = {"versions": RELEASES, "feature": SPECULATION}


@pack.wrap(
    "sglang.srt.speculative.spec_info:SpeculativeAlgorithm.create_worker",
    reason="The n-gram worker imports sgl_kernel, on every platform but CUDA, ROCm and XPU.",
    remove_when="SGLang imports that kernel where it launches it.",
    **_FOR_DRAFTS,
)
def ngrams_without_kernel_library(
    original: Callable[..., Any], self: SpeculativeAlgorithm, *args: Any, **kwargs: Any
) -> Any:
    from sglang.srt import utils

    if self.is_ngram():
        with overridden(utils, "is_xpu", lambda: True):
            importlib.import_module("sglang.kernels.ops.speculative.reconstruct_tree")
    return original(self, *args, **kwargs)


@pack.replace(
    "sglang.srt.mem_cache.memory_pool:MHATokenToKVPool._init_kv_copy_and_warmup",
    independent="SGLang's pool holds no tokens.",
    reason="It launches the Triton kernel that moves tokens within SGLang's pool.",
    remove_when="SGLang launches it only on a platform with Triton.",
    **_FOR_DRAFTS,
)
def no_pool_copies(self: Any) -> None:
    self._kv_copy_config = None


@pack.wrap(
    "sglang.srt.speculative.eagle_worker_v2:EagleDraftWorker.init_lm_head",
    reason="Most drafters wait for CUDA once they have taken the model's embedding and head.",
    remove_when="They ask the platform.",
    **_FOR_DRAFTS,
)
def share_head_on_any_device(original: Callable[[Any], None], self: Any) -> None:
    import torch

    device = active.context().device
    with (
        overridden(torch.cuda, "synchronize", device.synchronize),
        overridden(torch.cuda, "empty_cache", device.empty_cache),
    ):
        original(self)


@pack.wrap(
    "sglang.srt.models.llama_eagle:LlamaModel.__init__",
    reason="SGLang gives a random bias to an EAGLE drafter whose config says that it has none.",
    remove_when="SGLang reads the config's `bias`.",
    **_FOR_DRAFTS,
)
def eagle_without_bias(
    original: Callable[..., None], self: Any, config: Any, *args: Any, **kwargs: Any
) -> None:
    original(self, config, *args, **kwargs)
    if not getattr(config, "bias", True):
        self.fc.bias = None
