"""lmdeploy's side of a quantised checkpoint. It builds its float layers, and never its quantised ones."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from statistics import mode
from typing import Any, cast

import torch
from lmdeploy.pytorch.nn.linear.default import BaseLinear
from lmdeploy.pytorch.nn.moe.default import FusedMoE, LinearWeights
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from dlpatch.checkpoints.checkpoint import Checkpoint
from dlpatch.engines.lmdeploy.layers.moe import Experts
from dlpatch.engines.shared.context import Context
from dlpatch.engines.shared.quantised.load import QuantisedLoad, packing_of
from dlpatch.engines.shared.quantised.matrix import fill_place, hold_place, holds_place
from dlpatch.engines.shared.weights.biases import add_biases
from dlpatch.engines.shared.weights.names import is_head

__all__ = ["begin_load", "holding_places", "keep_parameters", "use_packings"]


@contextmanager
def holding_places() -> Iterator[None]:
    """Keeps the layers that this thread builds from taking memory, until their weights show what they are."""
    thread = threading.get_ident()

    def hold(module: nn.Module, name: str, parameter: Tensor) -> None:
        # A layer gets its weight a second time when it is tied, and after the load.
        is_new = name == "weight" and name not in module._parameters
        if is_new and isinstance(module, BaseLinear | LinearWeights) and threading.get_ident() == thread:
            hold_place(parameter)

    with register_module_parameter_registration_hook(hold):
        yield


def begin_load(model: Any, checkpoint: Checkpoint, context: Context) -> QuantisedLoad:
    """Readies a model that was built in `holding_places`."""
    dtype = mode(parameter.dtype for parameter in model.parameters())
    ranks = torch.distributed.get_world_size() if torch.distributed.is_initialized() else 1
    load = QuantisedLoad(checkpoint, context, dtype, ranks)
    if rename := getattr(model, "rename_weight", None):
        checkpoint.add_aliases(lambda module: [rename(f"{module}.bias").removesuffix(".bias")])
    add_biases(model, checkpoint, _add_to_linear)
    for name, module in model.named_modules():
        if isinstance(module, BaseLinear):
            _expect_linear(load, name, module)
        elif isinstance(module, FusedMoE):
            _expect_experts(load, name, module)
    return load


def use_packings(model: nn.Module) -> None:
    """Gives each layer's implementation its packed weights, if the layer has turned out to be quantised."""
    for module in model.modules():
        if isinstance(module, BaseLinear | FusedMoE):
            module.impl.packing = packing_of(module)


def keep_parameters(model: nn.Module) -> None:
    """Keeps the layers from making new parameters after a load. Kernels and loaders hold the old ones."""
    for module in model.modules():
        if isinstance(module, BaseLinear | FusedMoE):
            vars(module)["update_weights"] = lambda: None


def _expect_linear(load: QuantisedLoad, name: str, linear: BaseLinear) -> None:
    if not holds_place(linear.weight):
        return
    # Models read these two weights themselves, so they are dequantised.
    if name.endswith("kv_b_proj") or is_head(f"{name}.weight"):
        fill_place(linear.weight)
    else:
        load.expect_linear(name, linear, linear.weight)


def _expect_experts(load: QuantisedLoad, name: str, experts: FusedMoE) -> None:
    gate_up, down = experts.gate_up.weight, experts.down.weight
    if holds_place(down):
        spec = cast(Experts, experts.impl).spec(down.dtype, down.shape)
        load.expect_experts(name, experts, (gate_up, down), spec, one_by_one=False)


def _add_to_linear(module: nn.Module) -> bool:
    if not isinstance(module, BaseLinear):
        return False
    module.bias = nn.Parameter(module.weight.new_zeros(module.out_features), requires_grad=False)
    module.setup_loaders()
    return True
