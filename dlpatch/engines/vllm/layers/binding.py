"""The table that puts each layer of a loaded vLLM model on the vendor's kernels.

Instances are bound after loading. That reaches subclasses, which vLLM's `register_oot` does not, sees the
shapes that each rank really holds, and leaves every weight where vLLM's loader put it.
"""

from __future__ import annotations

from typing import NoReturn

import torch
from vllm.model_executor.layers.activation import GeluAndMul, SiluAndMul
from vllm.model_executor.layers.attention.mla_attention import MLAAttention
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.model_executor.layers.layernorm import GemmaRMSNorm, RMSNorm
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding
from vllm.model_executor.models.utils import StageMissingLayer

from dlpatch.engines.shared.layers.binder import Binding, Layer, exactly, instance_of, needs_no_kernel
from dlpatch.engines.vllm.layers import (
    attention,
    elementwise,
    linear,
    mla,
    moe,
    recurrent,
    rotary,
    sparse,
    towers,
)
from dlpatch.engines.vllm.layers.transformers_backend.model import bind_backend_model, is_backend_model
from dlpatch.engines.vllm.layers.transformers_backend.rotary import bind_angles, computes_angles
from dlpatch.engines.vllm.multimodal.cross_attention import bind_cross_attention, is_cross_attention
from dlpatch.engines.vllm.support import SUPPORT

__all__ = ["BINDINGS"]

_OWN_LAYERS = "dlpatch.engines.vllm.models.deepseek_v4."


def _refuse(layer: Layer) -> NoReturn:
    SUPPORT.refuse_op(type(layer.module).__name__, layer.name)


BINDINGS = (
    # It stands for a tower that was left out. It is first, because it shows that tower's attributes.
    needs_no_kernel(StageMissingLayer),
    # dlpatch's own layers have built their ops.
    Binding(lambda module: type(module).__module__.startswith(_OWN_LAYERS), lambda layer: None),
    Binding(is_backend_model, bind_backend_model),
    *towers.BINDINGS,
    Binding(computes_angles, bind_angles),
    Binding(
        attention.is_encoder_attention,
        attention.bind_encoder_attention,
        covers_children=True,
        constructors=attention.CONSTRUCTORS,
    ),
    Binding(
        attention.is_paged_attention,
        attention.bind_attention,
        covers_children=True,
        constructors=attention.CONSTRUCTORS,
    ),
    *sparse.BINDINGS,
    Binding(
        exactly(MLAAttention), mla.bind_latent_attention, covers_children=True, constructors=mla.CONSTRUCTORS
    ),
    *recurrent.BINDINGS,
    Binding(
        is_cross_attention, bind_cross_attention, covers_children=True, constructors=attention.CONSTRUCTORS
    ),
    Binding(instance_of(AttentionLayerBase), _refuse),
    Binding(moe.is_moe, moe.bind_moe, constructors=moe.CONSTRUCTORS),
    Binding(moe.is_bound_with_its_moe, lambda layer: None, covers_children=True),
    Binding(instance_of(LinearBase, VocabParallelEmbedding), linear.bind_linear),
    Binding(instance_of(torch.nn.Linear), linear.report_torch_linear),
    Binding(instance_of(LogitsProcessor), linear.check_logits_processor),
    Binding(
        instance_of(RMSNorm, GemmaRMSNorm), elementwise.bind_norm, constructors=elementwise.NORM_CONSTRUCTORS
    ),
    Binding(
        exactly(SiluAndMul, GeluAndMul),
        elementwise.bind_activation,
        constructors=elementwise.ACTIVATION_CONSTRUCTORS,
    ),
    Binding(
        instance_of(*rotary.CLASSES),
        rotary.bind_rotary,
        covers_children=True,
        constructors=rotary.CONSTRUCTORS,
    ),
)
