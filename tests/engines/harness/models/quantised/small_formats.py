"""GPTQ, AWQ, `quant_method: fp8`, and lmdeploy's `smooth_quant`."""

from dataclasses import dataclass

import numpy as np

from tests.engines.harness.models.quantised.format import Format
from tests.engines.harness.models.quantised.schemes import BLOCK, pack
from tests.engines.harness.models.storage_types import FLOAT8, cast

AWQ_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]  # the column that each nibble of a word holds, lowest nibble first


def _group_size(scheme):
    return -1 if scheme.group == "channel" else scheme.group


class _HalfScales(Format):
    """Scales and biases are float16, whatever the model's dtype."""

    def _floats(self, layer):
        bias = {} if layer.bias is None else {"bias": cast(layer.bias, "float16")}
        return {"scales": cast(layer.scales.T, "float16"), **bias}

    def scale_dtype(self, scheme, dtype):
        return "float16"


@dataclass(frozen=True)
class Gptq(_HalfScales):
    key = "gptq"
    #: "gptq" stores zero points less one, and "gptq_v2" as they are.
    convention: str = "gptq"

    def tensors(self, layer, dtype):
        bits, half = layer.scheme.bits, 2 ** (layer.scheme.bits - 1)
        return {
            "qweight": pack(layer.levels.T + half, bits, 0),
            "qzeros": pack(layer.zeros.T + half - (self.convention == "gptq"), bits, 1),
            **self._floats(layer),
            "g_idx": layer.groups,
        }

    def finish(self, draft):
        def fields(scheme):
            sizes = {"bits": scheme.bits, "group_size": _group_size(scheme)}
            return sizes | {"sym": scheme.symmetric, "desc_act": scheme.reordered}

        settings = fields(draft.usual) | {
            "quant_method": "gptq",
            "checkpoint_format": self.convention,
            "method": "gptq",
            "format": self.convention,
            "lm_head": False,
            "pack_dtype": "int32",
            "meta": {"damp_percent": 0.05, "static_groups": False, "true_sequential": True},
        }
        if others := {pattern: scheme for pattern, scheme in draft.plan.items() if pattern != ".*"}:
            settings["dynamic"] = {
                f"{'+' if scheme else '-'}:{pattern}": fields(scheme) if scheme else {}
                for pattern, scheme in others.items()
            }
        return (
            draft.config | {"quantization_config": settings},
            draft.weights,
            {"quantize_config.json": settings},
        )


class Awq(_HalfScales):
    key = "awq"

    def tensors(self, layer, dtype):
        return {
            "qweight": pack(layer.levels.T + 8, 4, 1, order=AWQ_ORDER),
            "qzeros": pack(layer.zeros.T + 8, 4, 1, order=AWQ_ORDER),
            **self._floats(layer),
        }

    def finish(self, draft):
        # The entries are parts of names.
        kept = [pattern.removeprefix(".*") for pattern, scheme in draft.plan.items() if not scheme]
        settings = {"quant_method": "awq", "bits": 4, "group_size": _group_size(draft.usual)}
        settings |= {"zero_point": True, "version": "gemm", "modules_to_not_convert": kept or None}
        return draft.config | {"quantization_config": settings}, draft.weights


class Fp8(Format):
    key = "fp8"

    def scale_dtype(self, scheme, dtype):
        return "float32"

    def tensors(self, layer, dtype):
        group = layer.scheme.group
        scales = layer.scales.reshape(()) if group == "tensor" else layer.scales
        tensors = {"weight_scale_inv" if group == "block" else "weight_scale": scales}
        if layer.scheme.inputs == "static":
            tensors["input_scale"] = cast(layer.input_scale, "float32")
        return tensors | {"weight": layer.levels.view(FLOAT8)}

    def finish(self, draft):
        settings = {"quant_method": "fp8", "activation_scheme": draft.usual.inputs}
        if draft.usual.group == "block":
            settings |= {"fmt": "e4m3", "weight_block_size": [BLOCK, BLOCK]}
            settings["modules_to_not_convert"] = draft.unquantised
        else:
            settings["ignored_layers"] = draft.unquantised
        return draft.config | {"quantization_config": settings}, draft.weights


class SmoothQuant(Format):
    key = "smooth_quant"

    def tensors(self, layer, dtype):
        return {"weight": layer.levels.astype(np.int8), "scale": layer.scales}

    def finish(self, draft):
        settings = {"quant_method": "smooth_quant", "quant_dtype": "int8"}
        return draft.config | {"quantization_config": settings}, draft.weights
