"""Huawei's ModelSlim. A description beside the weights names the scheme of every tensor."""

from dataclasses import dataclass

import numpy as np

from tests.engines.harness.models.quantised.format import Format
from tests.engines.harness.models.quantised.schemes import Scheme, exponents, pack
from tests.engines.harness.models.storage_types import FLOAT8, cast, widen

W8A8 = Scheme(8, inputs="asymmetric", label="W8A8")
W8A8_DYNAMIC = Scheme(8, inputs="dynamic", label="W8A8_DYNAMIC")
W8A8_MIX = Scheme(8, inputs="dynamic", label="W8A8_MIX")
W4A8 = Scheme(4, inputs="dynamic", label="W4A8_DYNAMIC")
W4A8_GROUPED = Scheme(4, 64, inputs="dynamic", label="W4A8_DYNAMIC")
W8A16 = Scheme(8, label="W8A16")
W8A16_ASYMMETRIC = Scheme(8, symmetric=False, label="W8A16")
W8A16_GROUPED = Scheme(8, 64, label="W8A16")
FP8 = Scheme(8, kind="float", inputs="dynamic", label="WFP8AFP8_DYNAMIC")
MXFP8 = Scheme(8, 32, "mx", inputs="dynamic", label="W8A8_MXFP8")
MXFP4 = Scheme(4, 32, "mx", inputs="dynamic", label="W4A8_MXFP")

# `model_quant_type` is the last of these that occurs.
_RANKED = ["W8A16", "W8A8_DYNAMIC", "W8A8_MIX", "W8A8", "WFP8AFP8_DYNAMIC", "W8A8_MXFP8", "W4A8_MXFP"]
_MOST_RANKS = 16


@dataclass(frozen=True)
class ModelSlim(Format):
    key = "modelslim"
    #: Before 1.0.0, files are named for the scheme, int4 is not packed, and smoothed norms are doubled.
    old: bool = False
    shards: int = 1

    def scale_dtype(self, scheme, dtype):
        return dtype if self.old else "float32"

    def tensors(self, layer, dtype):
        scheme, floats = layer.scheme, self.scale_dtype(layer.scheme, dtype)
        tensors = {} if layer.bias is None else {"bias": cast(layer.bias, floats)}
        if scheme.kind == "mx":
            weight = layer.levels.view(FLOAT8) if scheme.bits == 8 else pack(layer.levels, 4, 1, np.uint8)
            return tensors | {"weight": weight, "weight_scale": exponents(layer.scales)}
        tensors["weight"] = (
            layer.levels.view(FLOAT8) if scheme.kind == "float" else layer.levels.astype(np.int8)
        )
        if scheme.label != "W8A8" or self.old:
            tensors |= {
                "weight_scale": cast(layer.scales, floats),
                "weight_offset": cast(layer.zeros, floats),
            }
        if scheme.label in ("W8A8", "W8A8_MIX"):
            tensors |= _static(layer, floats, dtype)
        if scheme.bits == 4:
            tensors |= self._int4(layer, floats)
        return tensors

    def _int4(self, layer, floats):
        tensors = {}
        if layer.scheme.group != "channel":
            # The weight is rounded twice: to int8 by channel, and then to int4 by group.
            first = np.exp2(np.floor(np.log2(layer.scales.max(axis=1, keepdims=True) / 16)))
            for suffix, scales in ("", first), ("_second", layer.scales / first):
                tensors[f"weight_scale{suffix}"] = cast(scales, floats)
                tensors[f"weight_offset{suffix}"] = cast(0 * scales, floats)
        if not self.old:
            parts = _MOST_RANKS if layer.name.endswith(("o_proj", "down_proj", "w2")) else 1
            tensors["scale_bias"] = 8 * layer.values.reshape(len(layer.values), parts, -1).sum(axis=-1)
            tensors["weight"] = pack(layer.levels % 16, 4, 0, np.int8)
        return tensors

    def finish(self, draft):
        weights, kinds = draft.weights, {}
        for name in weights:
            layer, _, last = name.rpartition(".")
            scheme = draft.schemes.get(layer)
            kinds[name] = scheme.label if scheme and last != "bias" else "FLOAT"
        main = next((kind for kind in reversed(_RANKED) if kind in kinds.values()), "W4A8_DYNAMIC")
        if self.old:
            for norm in [name.removesuffix(".bias") for name in weights if name.endswith("norm.bias")]:
                for last in ("weight", "bias"):
                    weights[f"{norm}.module.{last}"] = weights[f"{norm}.{last}"]
                    kinds[f"{norm}.module.{last}"] = main
            files = {f"quant_model_description_{main.lower()}.json": {"model_quant_type": main} | kinds}
            return draft.config, weights, files, f"quant_model_weight_{main.lower()}.safetensors"
        groups = [s.group for s in draft.schemes.values() if s and s.group != "channel"]
        settings = {"version": "1.0.0", "model_quant_type": main, "group_size": groups[-1] if groups else 0}
        description = kinds | settings | {"metadata": {}, "optional": {}}
        # Shards end in the middle of layers.
        shards = [
            f"quant_model_weights-{i + 1:05}-of-{self.shards:05}.safetensors" for i in range(self.shards)
        ]
        places = {name: shards[i * self.shards // len(weights)] for i, name in enumerate(sorted(weights))}
        index = {"metadata": {"total_size": sum(x.nbytes for x in weights.values())}, "weight_map": places}
        files = {
            "quant_model_description.json": description,
            "quant_model_weights.safetensors.index.json": index,
        }
        return draft.config, weights, files


def _static(layer, floats, dtype):
    input_scale = cast([layer.input_scale], floats)
    scale = widen(input_scale) * layer.scales[:, 0]
    bias = 0 if layer.bias is None else layer.bias
    return {
        "input_scale": input_scale,
        "input_offset": cast([layer.input_zero], floats),
        "quant_bias": np.rint(bias / scale - layer.levels.sum(axis=1) * layer.input_zero).astype(np.int32),
        "deq_scale": scale if dtype == "bfloat16" else scale.view(np.int32).astype(np.int64),
    }
