"""The oracle: what a quantised checkpoint's tensors mean, worked out from its files in float64.

It shares nothing with dlpatch's reader or with the code that writes the tiny checkpoints, and it trusts its
input. Formats of floats run weight-only, and ModelSlim's W8A8_MIX runs as dynamic.
"""

import json
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import load_file


@dataclass
class Linear:
    #: The weight that the stored one stands for, [outputs, inputs].
    weight: torch.Tensor
    bias: torch.Tensor | None = None
    #: None, "token" for a step that each token sets, or the fixed step and zero point of int8 inputs.
    inputs: str | tuple[float, float] | None = None

    def __call__(self, x):
        exact = x.double()
        if self.inputs == "token":
            step = exact.abs().amax(-1, keepdim=True).clamp_min(1e-30) / 127
            exact = (exact / step).round() * step
        elif self.inputs:
            step, zero = self.inputs
            exact = ((exact / step + zero).round().clamp(-128, 127) - zero) * step
        return torch.nn.functional.linear(exact, self.weight, self.bias).to(x.dtype)


def read(folder) -> tuple[dict[str, Linear], dict[str, torch.Tensor]]:
    """Returns the quantised layers, and the tensors of all other modules, by their names."""
    folder = Path(folder)
    settings = json.loads((folder / "config.json").read_text()).get("quantization_config", {})
    for path in folder.glob("quant_model_description*.json"):
        settings = json.loads(path.read_text()) | {"quant_method": "modelslim"}
    modules = defaultdict(dict)
    for path in folder.glob("*.safetensors"):
        for name, tensor in load_file(path).items():
            module, _, last = name.rpartition(".")
            modules[module][last] = tensor
    layers, others = {}, {}
    for module, tensors in modules.items():
        if (
            tensors.keys() & {"qweight", "weight_packed"}
            or tensors.get("weight", torch.ones(1)).itemsize == 1
        ):
            layer = layers[module] = _FORMATS[settings["quant_method"]](module, tensors, settings)
            if layer.bias is None and "bias" in tensors:
                layer.bias = tensors["bias"].double()
            others |= {f"{module}.{last}": x for last, x in tensors.items() if last.startswith("kv_cache_")}
        # Old ModelSlim checkpoints hold each smoothed norm twice.
        elif not module.endswith("norm.module"):
            others |= {f"{module}.{last}": tensor for last, tensor in tensors.items()}
    return layers, others


def _fields(words, bits, axis):
    """Returns the unsigned numbers that are packed along an axis, lowest bits first."""
    shifts = range(0, 8 * words.itemsize, bits)
    fields = [words.long() >> shift & 2**bits - 1 for shift in shifts]
    return torch.stack(fields, axis + 1).flatten(axis, axis + 1)


def _spread(scales, like, block=None):
    """Repeats scales by tensor, channel, group or block, so that every weight has its own."""
    scales = scales.double().reshape(len(scales) if scales.dim() else 1, -1)
    rows, columns = block or (len(like) // len(scales), like.shape[1] // scales.shape[1])
    return scales.repeat_interleave(rows, 0).repeat_interleave(columns, 1)[: len(like), : like.shape[1]]


def _microscaled(weight, exponents):
    if weight.dtype == torch.uint8:
        codes = _fields(weight, 4, 1)
        weight = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])[codes % 8] * (1 - codes // 8 * 2)
    return Linear(weight.double() * _spread(2 ** (exponents.double() - 127), weight))


def _modelslim(name, t, description):
    kind, weight = description[f"{name}.weight"], t["weight"]
    if "MXFP" in kind:
        return _microscaled(weight, t["weight_scale"])
    if kind == "W8A8":
        # The device computes (int8(x / step + zero) @ weight + quant_bias) * deq_scale.
        scale, step, zero = t["deq_scale"], t["input_scale"].item(), t["input_offset"].item()
        scale = (scale.int().view(torch.float32) if scale.dtype == torch.int64 else scale).double()
        bias = (t["quant_bias"] + zero * weight.double().sum(1)) * scale
        return Linear(weight.double() * scale[:, None] / step, bias, (step, zero))
    if len(weight) < len(t["weight_scale"]):
        weight = (_fields(weight, 4, 0) + 8) % 16 - 8
    weight = weight.double()
    for stage in ("_second", ""):
        if f"weight_scale{stage}" in t:
            weight = weight - _spread(t[f"weight_offset{stage}"], weight)
            weight = weight * _spread(t[f"weight_scale{stage}"], weight)
    return Linear(weight, inputs="token" if kind in ("W8A8_DYNAMIC", "W8A8_MIX", "W4A8_DYNAMIC") else None)


def _compressed_tensors(name, t, settings):
    scales = t["weight_scale"]
    if scales.dtype == torch.uint8:
        return _microscaled(t.get("weight_packed", t.get("weight")), scales)
    if "weight_packed" in t:
        outputs, inputs = t["weight_shape"].tolist()
        bits = 32 * t["weight_packed"].shape[1] // inputs
        groups = t.get("weight_g_idx", torch.arange(inputs) // (inputs // scales.shape[1])).long()
        zeros = 2 ** (bits - 1)
        if "weight_zero_point" in t:
            zeros = _fields(t["weight_zero_point"], bits, 0)[:outputs, groups]
        return Linear((_fields(t["weight_packed"], bits, 1) - zeros) * scales.double()[:, groups])
    weight = t["weight"]
    by_block = scales.dim() == 2 and len(scales) < len(weight)
    layer = Linear(weight.double() * _spread(scales, weight, (128, 128) if by_block else None))
    if weight.dtype == torch.int8:
        zero = t.get("input_zero_point", torch.zeros(1)).item()
        layer.inputs = (t["input_scale"].item(), zero) if "input_scale" in t else "token"
    return layer


def _gptq(name, t, settings):
    bits, groups = 32 * len(t["qweight"]) // len(t["g_idx"]), t["g_idx"].long()
    zeros = _fields(t["qzeros"], bits, 1) + (settings.get("checkpoint_format") != "gptq_v2")
    return Linear(((_fields(t["qweight"], bits, 0) - zeros[groups]) * t["scales"].double()[groups]).T)


def _awq(name, t, settings):
    def columns(words):
        return _fields(words, 4, 1).unflatten(1, (-1, 2, 4)).transpose(2, 3).flatten(1).T

    weight = columns(t["qweight"])
    return Linear((weight - _spread(columns(t["qzeros"]), weight)) * _spread(t["scales"].T, weight))


def _fp8(name, t, settings):
    scales = t.get("weight_scale_inv", t.get("weight_scale"))
    return Linear(t["weight"].double() * _spread(scales, t["weight"], settings.get("weight_block_size")))


def _smooth_quant(name, t, settings):
    return Linear(t["weight"] * t["scale"].double(), inputs="token")


_FORMATS = {
    "modelslim": _modelslim,
    "compressed-tensors": _compressed_tensors,
    "gptq": _gptq,
    "awq": _awq,
    "fp8": _fp8,
    "smooth_quant": _smooth_quant,
}
