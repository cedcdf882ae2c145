"""Makes the weights of layers hold their place, in the engines whose layers have the form of vLLM's."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch

from dlpatch.engines.shared.quantised.load import QuantisedLoad
from dlpatch.engines.shared.quantised.matrix import hold_place, holds_place
from dlpatch.engines.shared.weights.biases import add_biases

__all__ = ["AnyDevice", "expect_layers", "for_experts", "for_linear"]


class AnyDevice:
    """What a `QuantizationConfig` answers when it leaves the format to dlpatch."""

    format: str

    def get_name(self) -> str:
        # Some models change their layers or their loader for a name that they know.
        return f"dlpatch {self.format}"

    def get_supported_act_dtypes(self) -> list[torch.dtype]:
        return [torch.bfloat16, torch.float16, torch.float32]

    @classmethod
    def get_min_capability(cls) -> int:
        return 0

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Any:
        raise NotImplementedError("It is made from the description of the whole checkpoint.")


def for_linear(method: Any, prefix: str) -> Any:
    """Returns the engine's float method, whose weight will now take no memory until it is loaded."""
    # Latent attention multiplies by this matrix head by head, so it is dequantised.
    return method if prefix.endswith("kv_b_proj") else _holding_places(method, "weight")


def for_experts(method: Any) -> Any:
    return _holding_places(method, "w13_weight", "w2_weight")


def _holding_places(method: Any, *names: str) -> Any:
    create_weights = method.create_weights

    def create(layer: torch.nn.Module, *args: Any, **kwargs: Any) -> None:
        create_weights(layer, *args, **kwargs)
        for name in names:
            hold_place(getattr(layer, name))

    method.create_weights = create
    return method


def expect_layers(
    load: QuantisedLoad,
    model: torch.nn.Module,
    mappers: Iterable[Any],
    linear_class: type[Any],
    expect_experts: Callable[[QuantisedLoad, str, Any], None],
) -> None:
    """Readies a new model for the load. `mappers` are its `WeightsMapper`s, which rename tensors."""
    for mapper in mappers:
        load.checkpoint.add_aliases(partial(_renamed, mapper))
    add_biases(model, load.checkpoint)
    for name, module in model.named_modules():
        if isinstance(module, linear_class) and holds_place(getattr(module, "weight", None)):
            load.expect_linear(name, module, module.weight)
        elif holds_place(getattr(module, "w2_weight", None)):
            expect_experts(load, name, module)


def _renamed(mapper: Any, module: str) -> list[str]:
    # DeepSeek-V4's mapper makes a router's `bias` its correction of the scores, which is no layer's bias.
    return [name.removesuffix(".bias") for name in mapper.apply_list([f"{module}.bias"])]
