"""Patches that put a model on the kernels and on decode graphs, and that let packs override models."""

from __future__ import annotations

import inspect
import pkgutil
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from dlpatch.engines.sglang.pack import pack
from dlpatch.engines.shared import active
from dlpatch.engines.shared.models import undo_for

if TYPE_CHECKING:
    from torch import Tensor

_RUNNER = "sglang.srt.model_executor.model_runner:ModelRunner"


@pack.wrap(
    f"{_RUNNER}.load_model",
    reason="Each layer gets the vendor's kernel once its weights are loaded.",
    remove_when="SGLang hands the loaded model to the platform.",
)
def bind_kernels(original: Callable[..., None], self: Any) -> None:
    from dlpatch.engines.sglang.layers.binding import BINDINGS
    from dlpatch.engines.shared.layers.binder import bind_model

    original(self)
    bind_model(self.model, BINDINGS, active.context(), self.dtype)


@pack.wrap(
    f"{_RUNNER}.init_cuda_graphs",
    reason="Decode steps replay the vendor's graphs. On a CPU, SGLang does not ask the platform for them.",
    remove_when="SGLang takes the platform's graph runner on every device.",
)
def decode_graphs(original: Callable[..., None], self: Any, *args: Any, **kwargs: Any) -> None:
    from sglang.srt.model_executor.cuda_graph_config import Backend, Phase, check_cuda_graph_backend

    from dlpatch.engines.sglang.runner.graphs import DecodeGraphRunner

    original(self, *args, **kwargs)
    if self.is_generation and not check_cuda_graph_backend(Phase.DECODE, Backend.DISABLED):
        self.decode_cuda_graph_runner = DecodeGraphRunner(self, active.context())


@pack.build(
    "sglang.srt.layers.vocab_parallel_embedding:get_masked_input_and_mask",
    reason="It is compiled on first use, inside the forward pass of every tensor-parallel rank.",
    remove_when="A platform can switch off SGLang's use of torch.compile.",
)
def uncompiled_embedding_mask(original: Callable[..., Any]) -> Any:
    return inspect.unwrap(original)


@pack.replace(
    "sglang.srt.layers.logits_processor:fused_softcap",
    reason="It is a Triton kernel.",
    remove_when="SGLang caps logits in plain torch on a platform without Triton.",
)
def soft_cap_logits(full_logits: Tensor, final_logit_softcapping: float) -> Tensor:
    return full_logits.div_(final_logit_softcapping).tanh_().mul_(final_logit_softcapping)


class _LazyModels(dict[str, Any]):
    """A table of model classes that imports an entry of the form `module:Class` when it is looked up."""

    def __getitem__(self, architecture: str) -> Any:
        entry = super().__getitem__(architecture)
        return pkgutil.resolve_name(entry) if isinstance(entry, str) else entry

    def get(self, architecture: str, default: Any = None) -> Any:
        return self[architecture] if architecture in self else default  # noqa: SIM401

    def __ror__(self, defaults: Any) -> Any:
        # SGLang may later run `models = defaults | models`. The undo needs the table to stay this object.
        self.update({**defaults, **self})
        return self


@pack.model_registry("sglang.srt.models.registry:ModelRegistry")
def register_model(registry: Any, architecture: str, implementation: str) -> Callable[[], None]:
    # SGLang's own table holds only classes that are imported already.
    if not isinstance(registry.models, _LazyModels):
        registry.models = _LazyModels(registry.models)
    undo = undo_for(registry.models, architecture)
    registry.models[architecture] = implementation
    return undo
