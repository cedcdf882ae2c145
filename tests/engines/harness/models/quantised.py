"""The tiny Qwen2 in each quantised format, and twins that hold the dequantised weights."""

from functools import partial

import numpy as np

from tests.engines.harness.models.architectures import qwen2

GROUP = 128
AWQ_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]  # the column that each nibble of a word holds, lowest nibble first


def _split():
    """Returns the config, the weights that stay as they are, and the projections' float32 weights."""
    config, weights = qwen2()
    names = [name.removesuffix(".weight") for name in weights if name.endswith("_proj.weight")]
    return config, weights, {name: weights.pop(f"{name}.weight").astype(np.float32) for name in names}


def _int8(weight):
    scale = (np.abs(weight).max(axis=1, keepdims=True) / 127).astype(np.float16).astype(np.float32)
    return np.clip(np.rint(weight / scale), -127, 127).astype(np.int8), scale


def _int4(weight):
    """Returns levels [inputs, outputs], with zero points and scales [groups, outputs]."""
    groups = weight.T.reshape(-1, GROUP, len(weight))
    low, high = groups.min(axis=1), groups.max(axis=1)
    scales = ((high - low) / 15).astype(np.float16).astype(np.float32)
    zeros = np.clip(np.rint(-low / scales), 0, 15)
    levels = np.clip(np.rint(groups / scales[:, None]) + zeros[:, None], 0, 15)
    return levels.reshape(weight.T.shape), zeros, scales


def _pack(levels):
    nibbles = levels.astype(np.uint32).reshape(len(levels), -1, 8)[..., AWQ_ORDER]
    words = np.bitwise_or.reduce(nibbles << np.arange(0, 32, 4, dtype=np.uint32), axis=-1)
    return np.ascontiguousarray(words).view(np.int32)


def _w8a8(scale_name, scale_dtype):
    config, weights, projections = _split()
    for name, weight in projections.items():
        weights[f"{name}.weight"], scale = _int8(weight)
        weights[f"{name}.{scale_name}"] = scale.astype(scale_dtype)
    return config, weights, list(projections)


def compressed_tensors():
    config, weights, _ = _w8a8("weight_scale", np.float16)
    int8 = {"num_bits": 8, "type": "int", "symmetric": True}
    scheme = {
        "targets": ["Linear"],
        "weights": int8 | {"strategy": "channel", "dynamic": False},
        "input_activations": int8 | {"strategy": "token", "dynamic": True},
    }
    config["quantization_config"] = {
        "quant_method": "compressed-tensors",
        "format": "int-quantized",
        "quantization_status": "compressed",
        "config_groups": {"group_0": scheme},
        "ignore": ["lm_head"],
    }
    return config, weights


def smooth_quant():
    config, weights, _ = _w8a8("scale", np.float32)
    return config | {"quantization_config": {"quant_method": "smooth_quant", "quant_dtype": "int8"}}, weights


def modelslim():
    config, weights, projections = _w8a8("weight_scale", np.float16)
    for name in projections:
        weights[f"{name}.weight_offset"] = np.zeros_like(weights[f"{name}.weight_scale"])
    kinds = {name: "W8A8_DYNAMIC" if "_proj.weight" in name else "FLOAT" for name in weights}
    return config, weights, {"quant_model_description.json": {"model_quant_type": "W8A8_DYNAMIC"} | kinds}


def awq():
    config, weights, projections = _split()
    for name, weight in projections.items():
        levels, zeros, scales = _int4(weight)
        weights[f"{name}.qweight"], weights[f"{name}.qzeros"] = _pack(levels), _pack(zeros)
        weights[f"{name}.scales"] = np.ascontiguousarray(scales, np.float16)
    scheme = {"quant_method": "awq", "bits": 4, "group_size": GROUP, "zero_point": True, "version": "gemm"}
    return config | {"quantization_config": scheme}, weights


def fp8():
    """Returns float weights whose config asks for FP8 at load, which is enough to be refused."""
    config, weights = qwen2()
    scheme = {"quant_method": "fp8", "activation_scheme": "dynamic", "fmt": "e4m3"}
    return config | {"quantization_config": scheme | {"weight_block_size": [128, 128]}}, weights


def _from_int8(weight):
    levels, scale = _int8(weight)
    return levels * scale


def _from_int4(weight):
    levels, zeros, scales = _int4(weight)
    return ((levels - zeros.repeat(GROUP, axis=0)) * scales.repeat(GROUP, axis=0)).T


def _twin(round_trip):
    config, weights, projections = _split()
    for name, weight in projections.items():
        weights[f"{name}.weight"] = round_trip(weight)
    weights = {name: np.ascontiguousarray(weight, np.float32) for name, weight in weights.items()}
    return config | {"torch_dtype": "float32"}, weights


QUANTISED = {
    **{make.__name__: make for make in (compressed_tensors, smooth_quant, modelslim, awq, fp8)},
    "compressed_tensors_dequantised": partial(_twin, _from_int8),
    "smooth_quant_dequantised": partial(_twin, _from_int8),
    "modelslim_dequantised": partial(_twin, _from_int8),
    "awq_dequantised": partial(_twin, _from_int4),
}
