"""Gives a model its adapters, whole or not at all."""

from __future__ import annotations

import json
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any, cast

import torch
from lmdeploy.pytorch.adapter.adapter import find_all_target, load_lora_weights
from lmdeploy.pytorch.config import TPMode
from lmdeploy.pytorch.nn.linear import LoRA
from safetensors.torch import load_file
from torch import Tensor

from dlpatch.engines.lmdeploy.layers.lora.products import Lora, TokenAdapters
from dlpatch.engines.lmdeploy.support import SUPPORT
from dlpatch.engines.shared.context import Context
from dlpatch.engines.shared.lora.reading import (
    Adapter,
    Factors,
    is_in_decoder,
    read_adapter,
    refuse_adapter,
)
from dlpatch.engines.shared.overrides import overridden

__all__ = ["add_adapters"]

#: Some models that fuse these layers do not say so.
_FUSED = {"qkv_proj": ["q_proj", "k_proj", "v_proj"], "gate_up_proj": ["gate_proj", "up_proj"]}
#: The layers that lmdeploy runs with a checkpoint's weights. It reorders or absorbs those of latent
#: attention, and the inputs of recurrent layers.
_AS_SAVED = (
    "q_proj k_proj v_proj qkv_proj o_proj out_proj gate_proj up_proj gate_up_proj down_proj wqkv wo w1 w2 w3 "
    "query_key_value dense dense_h_to_4h dense_4h_to_h"
)


def add_adapters(model: Any, folders: Mapping[str, str], dtype: torch.dtype, context: Context) -> None:
    # lmdeploy numbers them in this order.
    adapters = [_read(name, Path(folders[name]), dtype) for name in sorted(folders)]
    tokens = TokenAdapters(context, context.device.torch_device)
    with overridden(model, "packed_modules_mapping", getattr(model, "packed_modules_mapping", _FUSED)):
        ranks: dict[str, int] = {}
        for adapter in adapters:
            for name, factors in adapter.factors.items():
                ranks[_leaf(name)] = max(ranks.get(_leaf(name), 0), factors.rank)
        layers = []
        for leaf in sorted(ranks.keys() & _AS_SAVED.split()):
            found, part = find_all_target(model, leaf)
            linears = [it for name, it in found if is_in_decoder(name) and hasattr(it, "lora_adapters")]
            layers += [_Layer(it, leaf, part, len(adapters), ranks[leaf], dtype, tokens) for it in linears]
        for number, adapter in enumerate(adapters, 1):
            for name, factors in adapter.factors.items():
                _load(model, adapter.name, number, name, factors.with_rank(ranks[_leaf(name)]))
    for layer in layers:
        layer.drop_if_unused()
    prepare = model.prepare_inputs_for_generation

    def begin_step(past_key_values: Any, inputs_embeds: Any = None, context: Any = None) -> Any:
        tokens.begin_step(context)
        return prepare(past_key_values, inputs_embeds, context)

    model.prepare_inputs_for_generation = begin_step


def _leaf(name: str) -> str:
    return name.rpartition(".")[2]


def _read(name: str, folder: Path, dtype: torch.dtype) -> Adapter:
    config, pickled, safe = (
        folder / f"adapter_{it}" for it in ("config.json", "model.bin", "model.safetensors")
    )
    if not (config.is_file() and (safe.is_file() or pickled.is_file())):
        refuse_adapter(name, f"{folder} lacks {config.name} or {safe.name}")
    tensors = load_file(safe) if safe.is_file() else torch.load(pickled, "cpu", weights_only=True)
    adapter = read_adapter(name, json.loads(config.read_text()), tensors, dtype)
    for module in adapter.copies:
        refuse_adapter(name, f"lmdeploy has no place for its weight of {module}")
    return adapter


def _load(model: Any, adapter: str, number: int, module: str, factors: Factors) -> None:
    """Leaves the names to the model, which may also reorder the rows."""
    load = getattr(model, "load_lora_weights", partial(load_lora_weights, model))
    sides = {"A": factors.down, "B": factors.up}
    try:
        load([(f"base_model.model.{module}.lora_{it}.weight", x) for it, x in sides.items()], number)
    except KeyError:
        refuse_adapter(adapter, f"lmdeploy has no place for its factors of {module}")
    except (AssertionError, RuntimeError, ValueError) as error:
        shapes = f"{list(factors.down.shape)} and {list(factors.up.shape)}"
        refuse_adapter(adapter, f"its factors of {module} are {shapes}, which do not fit the layer ({error})")


class _Layer:
    """The adapters of one linear layer, or of one part of a fused one."""

    def __init__(
        self,
        linear: Any,
        leaf: str,
        part: int | None,
        slots: int,
        rank: int,
        dtype: torch.dtype,
        tokens: TokenAdapters,
    ) -> None:
        if linear.tp > 1 and linear.tp_mode == TPMode.DP_TP:
            why = "lmdeploy does not tell such a layer the adapters of the other replicas' tokens."
            SUPPORT.refuse(f"LoRA on a {leaf} that several replicas share", why)
        self._linear, self._leaf, self._part, self._rank, self._is_used = linear, leaf, part, rank, False
        start = 0 if part is None else sum(linear.all_out_features[:part])
        width = linear.out_features if part is None else linear.all_out_features[part]
        zeros = partial(torch.zeros, slots * rank, dtype=dtype, device=next(linear.parameters()).device)
        ranks = torch.tensor([0, *[rank] * slots], device="cpu")
        lora = LoRA(
            linear.in_features,
            width,
            ranks=ranks,
            scalings=torch.ones_like(ranks),
            lora_a=zeros(linear.in_features),
            lora_b=zeros(width),
            base_slice=slice(start, start + width),
            colwise=linear.colwise,
            is_tp=linear.is_tp,
        )
        cast(Lora, lora.impl).adapters = tokens
        # lmdeploy's own loaders divide a factor evenly among all ranks, however the layer is divided.
        vars(lora.lora_A)["weight_loader"] = self._load_down
        vars(lora.lora_B)["weight_loader"] = self._load_up
        linear.lora_adapters[leaf] = lora

    def drop_if_unused(self) -> None:
        if not self._is_used:
            del self._linear.lora_adapters[self._leaf]

    def _slot(self, parameter: Tensor, adapter_id: int) -> Tensor:
        self._is_used = True
        return parameter.data[(adapter_id - 1) * self._rank : adapter_id * self._rank]

    def _load_down(self, parameter: Tensor, down: Tensor, adapter_id: int) -> None:
        slot = self._slot(parameter, adapter_id)
        slot.copy_(_whole(down, slot.shape) if self._linear.colwise else self._share(down, slot.shape))

    def _load_up(self, parameter: Tensor, up: Tensor, adapter_id: int) -> None:
        slot, linear = self._slot(parameter, adapter_id), self._linear
        if not linear.colwise:
            share = _whole(up, slot.T.shape)
        elif not hasattr(linear, "out_names_map"):
            share = self._share(up, slot.T.shape)
        else:
            share = self._share_of_parts(up)
        slot.copy_(share.T.contiguous())

    def _share_of_parts(self, up: Tensor) -> Tensor:
        linear = self._linear
        names, all_parts = list(linear.out_names_map), up.new_empty(linear.out_features, self._rank)
        if self._part is not None:
            linear.weight_loader(all_parts, up, names[self._part])
            return cast(Tensor, all_parts.split(linear.all_out_features)[self._part])
        for name, rows in zip(names, linear.weight_spliter(up), strict=True):
            linear.weight_loader(all_parts, rows, name)
        return all_parts

    def _share(self, factor: Tensor, shape: torch.Size) -> Tensor:
        """Returns what the layer's own loader gives this rank."""
        share = factor.new_empty(shape)
        self._linear.weight_loader(share, factor)
        return share


def _whole(factor: Tensor, shape: torch.Size) -> Tensor:
    if factor.shape != shape:
        raise ValueError(f"it takes {list(shape)}")
    return factor
