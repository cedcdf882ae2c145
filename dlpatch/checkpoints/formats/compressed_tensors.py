"""compressed-tensors, which llm-compressor writes. Its settings give a scheme to each group of modules."""

from __future__ import annotations

import re
from collections.abc import Mapping
from math import ceil
from typing import Any

import torch
from torch import Tensor

from dlpatch.checkpoints.files import FLOATS
from dlpatch.checkpoints.formats.floats import MX_GROUP, fp4_layer, fp8_layer
from dlpatch.checkpoints.formats.integers import Inputs, Integers, fields, groups_of, signed
from dlpatch.checkpoints.formats.reader import Reader
from dlpatch.checkpoints.layer import Layer, Stored
from dlpatch.checkpoints.weight import Weight
from dlpatch.kernels.contracts import StaticW8A8Linear

__all__ = ["CompressedTensors"]

Settings = Mapping[str, Any]

_KEYS = """config_groups format global_compression_ratio ignore kv_cache_scheme quantization_status
    sparsity_config version""".split()  # noqa: SIM905
_SCHEME_KEYS = """actorder block_structure dynamic group_size num_bits observer observer_kwargs scale_dtype
    strategy symmetric type zp_dtype""".split()  # noqa: SIM905
_FORMATS = """float-quantized int-quantized mixed-precision mxfp4-pack-quantized mxfp8-quantized
    naive-quantized pack-quantized""".split()  # noqa: SIM905
_INPUT_TENSORS = ("input_scale", "input_zero_point")


class CompressedTensors(Reader):
    def check_settings(self) -> None:
        description = self.description
        description.check_keys(_KEYS)
        if (layout := (self.settings.get("sparsity_config") or {}).get("format", "dense")) != "dense":
            description.refuse(f"sparse weights ({layout})")
        groups = (self.settings.get("config_groups") or {}).values()
        self._groups = [group for group in groups if group.get("weights")]
        for group in self._groups:
            description.check_keys(("targets", "format", "weights", "input_activations"), group)
            if (layout := group.get("format") or self.settings.get("format")) not in _FORMATS:
                description.refuse(f"the format {layout}")
            weights = group["weights"]
            description.check_keys(_SCHEME_KEYS, weights)
            description.check_keys(_SCHEME_KEYS, group.get("input_activations") or {})
            strategies = ("tensor", "channel", "group", *["block"] * (weights.get("type") == "float"))
            if weights.get("num_bits") not in (4, 8) or weights.get("strategy") not in strategies:
                description.refuse(f"{weights.get('num_bits')}-bit weights by {weights.get('strategy')}")

    def layer(self, stored: Stored) -> Layer | None:
        if "weight_scale" not in stored and "weight_packed" not in stored:
            return None
        group = self._group_of(stored)
        weights, inputs = group["weights"], group.get("input_activations") or {}
        stored.ignore("weight_shape", "k_scale", "v_scale")
        if weights.get("type") != "float":
            return _integer_layer(stored, weights, inputs)
        stored.ignore(*_INPUT_TENSORS)
        if weights["num_bits"] == 4:
            if weights.get("group_size") != MX_GROUP:
                stored.refuse(f"4-bit floats in groups of {weights.get('group_size')}")
            return fp4_layer(stored, "weight_packed", "weight_scale")
        blocks = {"block": weights.get("block_structure"), "group": (1, weights.get("group_size"))}
        return fp8_layer(stored, "weight_scale", blocks.get(weights["strategy"]))

    def _group_of(self, stored: Stored) -> Settings:
        """A module's own name counts before a pattern, and that before the name of a class."""
        name = stored.module
        tests = (
            lambda target: target == name,
            lambda target: target.startswith("re:") and re.match(target[3:], name),
            lambda target: target == ("Embedding" if "embed" in name.rpartition(".")[2] else "Linear"),
            lambda target: target.isidentifier() and target[0].isupper(),
        )
        for test in tests:
            for group in self._groups:
                if any(map(test, group["targets"])):
                    return group  # type: ignore[no-any-return]
        # A model that renames its modules on saving keeps the old names in its targets.
        if len(self._groups) != 1:
            stored.reject("it is quantised, but no config group has it as a target")
        return self._groups[0]  # type: ignore[no-any-return]


def _rounding(inputs: Settings) -> Inputs:
    if (inputs.get("type", "int"), inputs.get("num_bits")) != ("int", 8):
        return "float"
    if not inputs.get("dynamic"):
        return "static" if inputs.get("strategy") == "tensor" else "float"
    return "dynamic" if inputs.get("strategy") == "token" and inputs.get("symmetric", True) else "float"


def _integer_layer(stored: Stored, weights: Settings, inputs: Settings) -> Layer:
    bits, size = weights["num_bits"], weights.get("group_size") if weights["strategy"] == "group" else None
    is_packed = "weight_packed" in stored
    if is_packed:
        out, words = stored.take("weight_packed", ["I32"], (None, None))
        width = words * 32 // bits
    else:
        out, width = stored.take("weight", ["I8"], (None, None))
    groups = ceil(width / size) if size else 1
    shapes: list[tuple[int, ...]] = [(out, groups)]
    if weights["strategy"] == "tensor":
        shapes = [(), (1,), (1, 1)]
    stored.take("weight_scale", FLOATS, *shapes)
    scheme = Integers(bits, _rounding(inputs), weights.get("symmetric", True), groups == 1)
    if "weight_zero_point" in stored or not scheme.is_symmetric:
        stored.take("weight_zero_point", ["I8", "I32"], *shapes, (ceil(out * bits / 32), groups))
    if "weight_g_idx" in stored or weights.get("actorder") in (True, "group", "dynamic"):
        stored.take("weight_g_idx", ["I32", "I64"], (width,))
    if scheme.op is StaticW8A8Linear:
        stored.take("input_scale", FLOATS, (), (1,))
        if "input_zero_point" in stored or not inputs.get("symmetric", True):
            stored.take("input_zero_point", ["I8", "I32"], (), (1,))
    else:
        stored.ignore(*_INPUT_TENSORS)

    def unpack(tensors: Mapping[str, Tensor]) -> Weight:
        values = signed(fields(tensors["weight_packed"], bits), bits) if is_packed else tensors["weight"]
        zeros, group_of = tensors.get("weight_zero_point"), tensors.get("weight_g_idx")
        if zeros is not None and zeros.dtype == torch.int32 and zeros.shape != tensors["weight_scale"].shape:
            zeros = signed(fields(zeros.T, bits), bits)[:, :out].T
        # It holds -1 where the inputs were not reordered.
        group_of = groups_of(width, size) if group_of is None or group_of.min() < 0 else group_of.long()
        rounding: tuple[float, ...] = ()
        if "input_scale" in tensors:
            rounding = float(tensors["input_scale"]), float(tensors.get("input_zero_point", 0))
        scales = tensors["weight_scale"]
        return scheme.weight(stored, values, scales, zeros, group_of=group_of, input_rounding=rounding)

    return Layer(stored, scheme.op, (out, width), unpack)
