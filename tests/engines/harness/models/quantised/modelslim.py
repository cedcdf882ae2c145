"""Huawei's ModelSlim. A description beside the weights names the scheme of every tensor."""

from dataclasses import dataclass
from itertools import product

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
    #: "command" for `msmodelslim quant`, "calibrator" for its older interface, or "old" for that interface's
    #: files from before version 1.0.0, in which int4 is not packed and each smoothed norm is stored twice.
    writer: str = "command"
    shards: int = 1

    @property
    def old(self):
        return self.writer == "old"

    def scale_dtype(self, scheme, dtype):
        return "float32" if self.writer == "command" or scheme.bits == 4 else dtype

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
            tensors |= self._int4(layer)
        return tensors

    def _int4(self, layer):
        tensors = {}
        if layer.scheme.group != "channel":
            # The weight is rounded twice: to int8 by channel, and then to int4 by group.
            first = np.exp2(np.floor(np.log2(layer.scales.max(axis=1, keepdims=True) / 16)))
            tensors = {
                "weight_scale": first,
                "weight_offset": np.zeros_like(first),
                "weight_scale_second": layer.scales / first,
                "weight_offset_second": np.zeros(layer.scales.shape, np.int64),
            }
        if not self.old:
            parts = _MOST_RANKS if layer.name.endswith(("o_proj", "down_proj")) else 1
            tensors["scale_bias"] = 8 * layer.values.reshape(len(layer.values), parts, -1).sum(axis=-1)
            tensors["weight"] = pack(layer.levels % 16, 4, 0, np.int8)
        return tensors

    def finish(self, draft):
        weights = draft.weights
        if self.old and draft.added_biases:
            # The last norm is wrapped like the others, and a static layer's new bias is only in `quant_bias`.
            weights["model.norm.bias"] = np.zeros(draft.config["hidden_size"], np.float32)
            for name in draft.added_biases:
                if draft.schemes.get(name.removesuffix(".bias")) == W8A8:
                    del weights[name]
        kinds = {}
        for name in weights:
            layer, _, last = name.rpartition(".")
            scheme = draft.schemes.get(layer)
            kinds[name] = scheme.label if scheme and last != "bias" else "FLOAT"
        main = next((kind for kind in reversed(_RANKED) if kind in kinds.values()), "W4A8_DYNAMIC")
        smoothed = [name.removesuffix(".bias") for name in weights if name.endswith("norm.bias")]
        weights |= {f"{norm}.bias": widen(weights[f"{norm}.bias"]) for norm in smoothed}
        description, stem = kinds | {"model_quant_type": main}, f"quant_model_weight_{main.lower()}"
        if self.old:
            for norm, last in product(smoothed, ("weight", "bias")):
                weights[f"{norm}.module.{last}"] = weights[f"{norm}.{last}"]
                description[f"{norm}.module.{last}"] = main
            files = {f"quant_model_description_{main.lower()}.json": description}
            return draft.config, weights, files, f"{stem}.safetensors"
        groups = [s.group for s in draft.schemes.values() if s and s.group != "channel"]
        description |= {"version": "1.0.0", "group_size": groups[-1] if groups else 0}
        if self.writer == "command":
            description, stem = description | {"metadata": {}, "optional": {}}, "quant_model_weights"
        files = {"quant_model_description.json": description}
        return draft.config, weights, files | {f"{stem}.safetensors.index.json": self._index(stem, weights)}

    def _index(self, stem, weights):
        """Shards end in the middle of layers."""
        shards = [f"{stem}-{index + 1:05}-of-{self.shards:05}.safetensors" for index in range(self.shards)]
        places = {name: shards[i * self.shards // len(weights)] for i, name in enumerate(sorted(weights))}
        return {"metadata": {"total_size": sum(x.nbytes for x in weights.values())}, "weight_map": places}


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
