"""Patches that put a model on the kernels and on decode graphs, and that let packs override models."""

from __future__ import annotations

import inspect
import pkgutil
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, cast

from dlpatch.engines.sglang import options
from dlpatch.engines.sglang.pack import models_calling, pack
from dlpatch.engines.sglang.support import SUPPORT
from dlpatch.engines.shared import active
from dlpatch.engines.shared.conditions import WITHOUT_TRITON
from dlpatch.engines.shared.models import naming_missing_fields, undo_for
from dlpatch.engines.shared.overrides import overridden

if TYPE_CHECKING:
    from sglang.srt.managers.schedule_batch import ScheduleBatch
    from sglang.srt.model_executor.model_runner import ModelRunner
    from sglang.srt.models.registry import _ModelRegistry
    from torch import Tensor

    from dlpatch.engines.sglang.layers.attention import KernelAttentionBackend

_RUNNER = "sglang.srt.model_executor.model_runner:ModelRunner"
_SOFT_CAP = "sglang.srt.layers.logits_processor:fused_softcap"
_MODEL_HOOK = "sglang.srt.arg_groups.model_hook"
_CHOOSE_THEIR_BACKEND = ("Exaone4", "ExaoneMo", "Gemma4", "GptOss", "Llama4")
_ACCEPTS_BACKEND = "SGLang accepts the attention backend of an out-of-tree platform for every model."


@pack.wrap(
    "sglang.srt.configs.model_config:get_config",
    reason="A model that needs a missing op often fails first in SGLang's reading of its config.",
    remove_when="dlpatch has these ops.",
)
def refuse_by_config(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    config = original(*args, **kwargs)
    options.check_layers(config)
    return config


@pack.wrap(
    f"{_RUNNER}.load_model",
    reason="Each layer gets the vendor's kernel once its weights are loaded.",
    remove_when="SGLang hands the loaded model to the platform.",
)
def bind_kernels(original: Callable[..., None], self: ModelRunner) -> None:
    from dlpatch.engines.sglang.layers.attention import bind_attention
    from dlpatch.engines.sglang.layers.binding import bindings_for
    from dlpatch.engines.sglang.ranks.shards import for_attention
    from dlpatch.engines.sglang.runner.batch import residuals_among
    from dlpatch.engines.shared.layers.binder import bind_model, recording_arguments

    bindings = bindings_for(self.model_config)
    with recording_arguments(bindings), naming_missing_fields(SUPPORT):
        original(self)
    vars(self.model)["dlpatch_residuals"] = residuals_among
    bind_model(self.model, bindings, active.context(), self.dtype)
    bind_attention(self, for_attention(self, active.context()))


@pack.wrap(
    "sglang.srt.model_executor.forward_batch_info:ForwardBatch.init_new",
    reason="Some rotary embeddings and masks depend on where a prompt ends, which a step does not say.",
    remove_when="A ForwardBatch has the length of each prompt, and of each answer so far.",
)
def note_request_lengths(
    original: Callable[..., Any],
    cls: type,
    batch: ScheduleBatch,
    model_runner: ModelRunner,
    *args: Any,
    **kwargs: Any,
) -> Any:
    cast("KernelAttentionBackend", model_runner.attn_backend).note_requests(batch)
    return original(cls, batch, model_runner, *args, **kwargs)


@pack.wrap(
    f"{_MODEL_HOOK}:handle_model_specific_adjustments",
    reason="For some models, SGLang insists on one of its own attention backends.",
    remove_when=_ACCEPTS_BACKEND,
)
def pass_backend_checks(original: Callable[[Any], None], server_args: Any) -> None:
    from sglang.srt.arg_groups.model_override_base import model_config_of
    from sglang.srt.arg_groups.overrides import declare_resolution

    config = model_config_of(server_args)
    if not (config.hf_config.architectures or [""])[0].startswith(_CHOOSE_THEIR_BACKEND):
        return original(server_args)
    _declare_backend(server_args, "triton")
    original(server_args)
    # For gpt-oss in MXFP4, SGLang also insists on the dtype of its kernels.
    declare_resolution(server_args, "dlpatch", dtype=str(config.dtype).removeprefix("torch."))
    return _declare_backend(server_args, options.BACKEND)


@pack.wrap(
    f"{_MODEL_HOOK}:handle_model_specific_adjustments",
    reason="For sparse attention, SGLang asks CUDA which kernels to take, and sets their page size.",
    remove_when=_ACCEPTS_BACKEND,
)
def sparse_on_any_device(original: Callable[[Any], None], server_args: Any) -> None:
    from sglang.srt.arg_groups.model_override_base import model_config_of
    from sglang.srt.configs import model_config

    if not options.sparse_top_k(model_config_of(server_args)):
        return original(server_args)
    with overridden(model_config, "is_deepseek_dsa", lambda config: False):
        return original(server_args)


@pack.wrap(
    f"{_MODEL_HOOK}:handle_model_capability_adjustments",
    reason="For a prefix language model, SGLang switches to its Triton attention backend.",
    remove_when=_ACCEPTS_BACKEND,
)
def keep_backend(original: Callable[[Any], None], server_args: Any) -> None:
    original(server_args)
    _declare_backend(server_args, options.BACKEND)


def _declare_backend(server_args: Any, name: str) -> None:
    from sglang.srt.arg_groups.overrides import declare_resolution

    declare_resolution(server_args, "dlpatch", attention_backend=name)


@pack.wrap(
    f"{_RUNNER}.init_cuda_graphs",
    reason="Decode steps replay the vendor's graphs. On a CPU, SGLang does not ask the platform for them.",
    remove_when="SGLang takes the platform's graph runner on every device.",
)
def decode_graphs(original: Callable[..., None], self: ModelRunner, *args: Any, **kwargs: Any) -> None:
    from dlpatch.engines.sglang.ranks.steps import among_ranks
    from dlpatch.engines.sglang.runner.graphs import DecodeGraphRunner, run_idle_step, wants_graphs
    from dlpatch.engines.shared.resources.warm_up import warm_up

    original(self, *args, **kwargs)
    idle_step: Callable[[ModelRunner], None] = run_idle_step
    if self.spec_algorithm.is_some():
        from dlpatch.engines.sglang.speculation.graphs import graph_runner, run_idle_steps

        self.decode_cuda_graph_runner, idle_step = graph_runner(self, active.context()), run_idle_steps
    elif self.is_generation and wants_graphs():
        self.decode_cuda_graph_runner = among_ranks(DecodeGraphRunner(self, active.context()), self)
    # A model that only embeds has no decode step. Its ranks still agree on the kernels built so far.
    vocabulary = self.model_config.vocab_size if self.is_generation else 0
    warm_up(active.context(), lambda: idle_step(self) if self.is_generation else None, vocabulary)


@pack.build(
    "sglang.srt.layers.vocab_parallel_embedding:get_masked_input_and_mask",
    reason="It is compiled on first use, inside the forward pass of every tensor-parallel rank.",
    remove_when="A platform can switch off SGLang's use of torch.compile.",
)
def uncompiled_embedding_mask(original: Callable[..., Any]) -> Any:
    return inspect.unwrap(original)


@pack.replace(
    _SOFT_CAP,
    feature=models_calling(_SOFT_CAP),
    requires=WITHOUT_TRITON,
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
def register_model(registry: _ModelRegistry, architecture: str, implementation: str) -> Callable[[], None]:
    # SGLang's own table holds only classes that are imported already.
    if not isinstance(registry.models, _LazyModels):
        registry.models = _LazyModels(registry.models)
    undo = undo_for(registry.models, architecture)
    registry.models[architecture] = implementation
    return undo
