"""The model runner: kernels in the layers, decode graphs, and no Triton or compiler on the way."""

from __future__ import annotations

import inspect
from typing import TYPE_CHECKING, Any

from dlpatch.engines.sglang.pack import Original, pack

if TYPE_CHECKING:
    from torch import Tensor

_RUNNER = "sglang.srt.model_executor.model_runner:ModelRunner"


@pack.wrap(f"{_RUNNER}.load_model", reason="Each layer gets the vendor's kernel once its weights are there.")
def bind_kernels(original: Original, self: Any) -> None:
    from dlpatch.engines.sglang.layers import binding

    original(self)
    binding.bind_kernels(self.model, self.dtype)


@pack.wrap(
    f"{_RUNNER}.init_cuda_graphs",
    reason="Decode steps replay the vendor's graphs. The platform's hook for that is not asked on a CPU.",
)
def decode_graphs(original: Original, self: Any, *args: Any, **kwargs: Any) -> None:
    from sglang.srt.model_executor.cuda_graph_config import Backend, Phase, check_cuda_graph_backend

    from dlpatch.engines.sglang.runner.graphs import DecodeGraphRunner

    original(self, *args, **kwargs)
    if self.is_generation and not check_cuda_graph_backend(Phase.DECODE, Backend.DISABLED):
        self.decode_cuda_graph_runner = DecodeGraphRunner(self)


@pack.build(
    "sglang.srt.layers.vocab_parallel_embedding:get_masked_input_and_mask",
    reason="It is compiled on first use, inside the forward pass of every tensor-parallel rank.",
)
def uncompiled_embedding_mask(original: Original) -> Any:
    return inspect.unwrap(original)


@pack.replace("sglang.srt.layers.logits_processor:fused_softcap", reason="It is a Triton kernel.")
def soft_cap_logits(full_logits: Tensor, final_logit_softcapping: float) -> Tensor:
    return full_logits.div_(final_logit_softcapping).tanh_().mul_(final_logit_softcapping)


@pack.replace(
    "sglang.srt.utils.common:support_triton",
    versions="<0.5.22",
    reason="This release assumes Triton for every attention backend but two of its own.",
)
def no_triton(backend: str) -> bool:
    return False


_PAGED = "sglang.srt.mem_cache.allocator.paged"


@pack.build(f"{_PAGED}:alloc_extend_kernel", versions="<0.5.22", reason="It is a Triton kernel.")
def allocate_extend(original: Any) -> Any:
    from dlpatch.engines.sglang.runner import paging

    return paging.Launchable(paging.allocate_extend)


@pack.build(f"{_PAGED}:alloc_decode_kernel", versions="<0.5.22", reason="It is a Triton kernel.")
def allocate_decode(original: Any) -> Any:
    from dlpatch.engines.sglang.runner import paging

    return paging.Launchable(paging.allocate_decode)
