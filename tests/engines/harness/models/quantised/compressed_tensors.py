"""compressed-tensors, as llm-compressor writes it."""

import numpy as np

from tests.engines.harness.models.quantised.format import Format
from tests.engines.harness.models.quantised.schemes import BLOCK, exponents, pack
from tests.engines.harness.models.storage_types import FLOAT8, cast


def _layout(scheme):
    if scheme.kind == "mx":
        return "mxfp4-pack-quantized" if scheme.bits == 4 else "mxfp8-quantized"
    if scheme.kind == "float":
        return "float-quantized" if scheme.inputs else "naive-quantized"
    return "int-quantized" if scheme.inputs else "pack-quantized"


class CompressedTensors(Format):
    key = "compressed_tensors"

    def tensors(self, layer, dtype):
        scheme, levels = layer.scheme, layer.levels
        scales = layer.scales.flatten() if scheme.group == "tensor" else layer.scales
        tensors = {"weight_scale": exponents(scales) if scheme.kind == "mx" else cast(scales, dtype)}
        if _layout(scheme) == "pack-quantized":
            half = 2 ** (scheme.bits - 1)
            tensors["weight_packed"] = pack(levels + half, scheme.bits, 1)
            tensors["weight_shape"] = np.array(levels.shape, np.int64)
            if not scheme.symmetric:
                tensors["weight_zero_point"] = pack(layer.zeros + half, scheme.bits, 0)
            if scheme.reordered:
                tensors["weight_g_idx"] = layer.groups
        elif _layout(scheme) == "mxfp4-pack-quantized":
            tensors["weight_packed"] = pack(levels, 4, 1, np.uint8)
        else:
            tensors["weight"] = levels.astype(np.int8) if scheme.kind == "int" else levels.view(FLOAT8)
        if scheme.inputs in ("static", "asymmetric"):
            tensors["input_scale"] = cast([layer.input_scale], dtype)
        if scheme.inputs == "asymmetric":
            tensors["input_zero_point"] = np.array([layer.input_zero], np.int8)
        return tensors

    def finish(self, draft):
        """The expressions of a plan must not overlap here, except for the last, `.*`."""
        plan = {pattern: scheme for pattern, scheme in draft.plan.items() if scheme}
        groups = [
            {
                "targets": ["Linear" if pattern == ".*" else f"re:{pattern}$"],
                "format": _layout(scheme),
                "weights": _weights(scheme),
                "input_activations": _inputs(scheme),
                "output_activations": None,
            }
            for pattern, scheme in plan.items()
        ]
        layouts = {group["format"] for group in groups}
        settings = {
            "quant_method": "compressed-tensors",
            "format": layouts.pop() if len(layouts) == 1 else "mixed-precision",
            "quantization_status": "compressed",
            "config_groups": {f"group_{index}": group for index, group in enumerate(groups)},
            "ignore": draft.unquantised,
            "global_compression_ratio": None,
            "kv_cache_scheme": None,
            "sparsity_config": {},
            "transform_config": {},
            "version": "0.18.0",
        }
        return draft.config | {"quantization_config": settings}, draft.weights


def _arguments(scheme, bits, group, *, symmetric, dynamic):
    return {
        "num_bits": bits,
        "type": "int" if scheme.kind == "int" else "float",
        "strategy": "group" if isinstance(group, int) else group,
        "group_size": group if isinstance(group, int) else None,
        "block_structure": [BLOCK, BLOCK] if group == "block" else None,
        "symmetric": symmetric,
        "dynamic": dynamic,
        "actorder": None,
        "observer": None if dynamic else "memoryless_minmax",
        "observer_kwargs": {},
        "scale_dtype": "torch.uint8" if scheme.kind == "mx" else None,
        "zp_dtype": None if symmetric else "torch.int8",
    }


def _weights(scheme):
    arguments = _arguments(scheme, scheme.bits, scheme.group, symmetric=scheme.symmetric, dynamic=False)
    return arguments | {"actorder": "group" if scheme.reordered else None}


def _inputs(scheme):
    if scheme.inputs is None:
        return None
    dynamic = scheme.inputs == "dynamic"
    group = (
        32 if scheme.kind == "mx" else BLOCK if scheme.group == "block" else "token" if dynamic else "tensor"
    )
    bits = scheme.bits if scheme.kind == "mx" else 8
    return _arguments(scheme, bits, group, symmetric=scheme.inputs != "asymmetric", dynamic=dynamic)
