"""Huawei's ModelSlim. Its description names the scheme of every tensor."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping
from functools import partial

import torch
from torch import Tensor

from dlpatch.checkpoints.cache import ATTENTION_SCHEME, CACHE_KEYS
from dlpatch.checkpoints.files import FLOATS, Files
from dlpatch.checkpoints.formats.floats import MX_GROUP, fp4_layer, fp8_layer
from dlpatch.checkpoints.formats.integers import Inputs, Integers, fields, signed
from dlpatch.checkpoints.formats.reader import Reader
from dlpatch.checkpoints.layer import Layer, Stored
from dlpatch.checkpoints.weight import Weight
from dlpatch.errors import CheckpointError

__all__ = ["LAST_NORM", "ModelSlim"]

#: In a checkpoint rotated by Q, `Q.T @ diag(w) @ Q` for the weight w that the last norm had before.
LAST_NORM = "rot.weight"
_KEYS = ("version", "model_quant_type", "group_size", "metadata", "optional", "is_rot_used", *CACHE_KEYS)
_STATIC_TENSORS = ("input_scale", "input_offset", "deq_scale", "quant_bias")
_NUMBERS = (*FLOATS, "I8", "I32", "I64")
#: Older releases store the smoothed weight and the bias of a norm under this name.
_SMOOTHED = (".module.weight", ".module.bias")


class ModelSlim(Reader):
    def check_settings(self) -> None:
        description, settings = self.description, self.settings
        # A key that names a tensor has a scheme as its value.
        kinds = {key: kind for key, kind in settings.items() if "." in key or kind == "FLOAT"}
        description.check_keys({*_KEYS, *kinds})
        if (version := settings.get("version")) not in (None, "1.0.0"):
            description.refuse(f"the version {version}")
        for key in settings.get("metadata") or ():
            description.refuse(f"metadata.{key}" + " (rotations at run time)" * (key == "quarot"))
        description.check_keys(("quarot",), settings.get("optional") or {})
        self._schemes = {
            name.removesuffix(".weight"): kind
            for name, kind in kinds.items()
            if name.endswith(".weight") and not name.endswith(_SMOOTHED) and kind != "FLOAT"
        }
        for module, kind in self._schemes.items():
            if not isinstance(kind, str) or kind not in _SCHEMES:
                description.refuse(f"the scheme {kind} for {module}")
        for name, kind in kinds.items():
            if name.endswith(".quant_type") and not ATTENTION_SCHEME.search(name):
                description.refuse(f"the scheme {kind} for {name}")

    def listed(self) -> Iterable[str]:
        return self._schemes

    def of_drafter(self, files: Files) -> set[str]:
        if not self.settings.get("is_rot_used"):
            return set()
        header = files.headers.get(LAST_NORM)
        if header is None or header.dtype not in FLOATS or header.shape != header.shape[:1] * 2:
            raise CheckpointError(
                f"{self.description.file} has is_rot_used, but the files in {files.folder} have no square "
                f"matrix {LAST_NORM}. Make sure that the download is complete, with rot.safetensors."
            )
        return {LAST_NORM}

    def renamed(self, tensors: Collection[str]) -> dict[str, str]:
        return {name: ".".join(name.rsplit(".module.", 1)) for name in tensors if name.endswith(_SMOOTHED)}

    def layer(self, stored: Stored) -> Layer | None:
        kind = self._schemes.get(stored.module)
        if kind == "W4A16" and "version" in self.settings:
            return _packed_w4a16(stored)
        return _SCHEMES[kind](stored) if kind else None


def _static(stored: Stored) -> Layer:
    """The product is (int8(x / input_scale + input_offset) @ weight + quant_bias) * deq_scale."""
    out, width = stored.take("weight", ["I8"], (None, None))
    stored.take("input_scale", FLOATS, (), (1,))
    stored.take("input_offset", _NUMBERS, (), (1,))
    stored.take("deq_scale", ["F32", "I64"], (out,))
    stored.take("quant_bias", ["I32"], (out,))
    if "bias" in stored:
        stored.take("bias", FLOATS, (out,))
    stored.ignore("weight_scale", "weight_offset")
    scheme = Integers(8, "static")

    def unpack(tensors: Mapping[str, Tensor]) -> Weight:
        values, product_scale = tensors["weight"], tensors["deq_scale"]
        step, zero = float(tensors["input_scale"]), float(tensors["input_offset"])
        if not (step > 0 and zero.is_integer()):
            stored.refuse(f"the input_scale {step} with the input_offset {zero}")
        if product_scale.dtype == torch.int64:
            # Unless the model is bfloat16, the low half holds the bits of the float.
            product_scale = product_scale.int().view(torch.float32)
        bias = None
        if "bias" not in tensors:
            # Each rank's op corrects for the offset of its own inputs, so only the rest is a bias.
            bias = (tensors["quant_bias"] + int(zero) * values.sum(1)) * product_scale.double()
            bias = bias.float() if bias.any() else None
        return scheme.weight(stored, values, product_scale / step, input_rounding=(step, zero), bias=bias)

    return Layer(stored, scheme.op, (out, width), unpack)


def _take_scales(stored: Stored, out: int, width: int, suffix: str = "") -> int:
    """Returns the number of groups."""
    shape = stored.take(f"weight_scale{suffix}", FLOATS, (out,), (out, None), (1,))
    if f"weight_offset{suffix}" in stored:
        stored.take(f"weight_offset{suffix}", _NUMBERS, shape)
    groups = shape[1] if len(shape) == 2 else 1
    if not groups or width % groups:
        stored.reject(f"it has {groups} groups for {width} inputs", f"weight_scale{suffix}")
    return groups


def _scaled(stored: Stored, bits: int, inputs: Inputs, spare: Collection[str] = ()) -> Layer:
    out, width = stored.take("weight", ["I8"], (None, None))
    scheme = Integers(bits, inputs, is_by_channel=_take_scales(stored, out, width) == 1)
    stored.ignore(*spare)

    def unpack(tensors: Mapping[str, Tensor]) -> Weight:
        return scheme.weight(stored, tensors["weight"], tensors["weight_scale"], tensors.get("weight_offset"))

    return Layer(stored, scheme.op, (out, width), unpack)


def _int4_pairs(packed: Tensor, axis: int) -> Tensor:
    """Each byte holds two neighbours along that axis, in two's complement."""
    return signed(fields(packed.transpose(axis, 1), 4) ^ 8, 4).transpose(axis, 1)


def _packed_w4a16(stored: Stored) -> Layer:
    rows, columns = stored.take("weight", ["I8"], (None, None))
    # Scales by channel go with pairs of inputs, and groups with pairs of outputs.
    axis = int("weight_scale" in stored and stored.headers["weight_scale"].shape[-1] == 1)
    shape, scheme = (rows, 2 * columns) if axis else (2 * rows, columns), Integers(4)
    _take_scales(stored, *shape)

    def unpack(tensors: Mapping[str, Tensor]) -> Weight:
        values = _int4_pairs(tensors["weight"], axis)
        return scheme.weight(stored, values, tensors["weight_scale"], tensors.get("weight_offset"))

    return Layer(stored, scheme.op, shape, unpack)


def _w4a8(stored: Stored) -> Layer:
    """From version 1.0.0 on, a byte holds two outputs. Groups have a second scale, on top of the row's."""
    rows, width = stored.take("weight", ["I8"], (None, None))
    is_packed, scheme = "scale_bias" in stored, Integers(4, "dynamic")
    out = 2 * rows if is_packed else rows
    _take_scales(stored, out, width)
    if "weight_scale_second" in stored:
        _take_scales(stored, out, width, "_second")
    # It corrects for how one device's op splits its inputs, and follows from the weights.
    stored.ignore("scale_bias")

    def unpack(tensors: Mapping[str, Tensor]) -> Weight:
        values = _int4_pairs(tensors["weight"], 0) if is_packed else tensors["weight"]
        scales = tensors["weight_scale"].float().reshape(out, -1)
        if "weight_scale_second" in tensors:
            scales = scales * tensors["weight_scale_second"].float().reshape(out, -1)
        offsets = [tensor.flatten() for role, tensor in tensors.items() if role.startswith("weight_offset")]
        return scheme.weight(stored, values, scales, torch.cat(offsets) if offsets else None)

    return Layer(stored, scheme.op, (out, width), unpack)


def _fp8(stored: Stored) -> Layer:
    stored.ignore("weight_offset")
    return fp8_layer(stored, "weight_scale", None)


_mxfp4 = partial(fp4_layer, values="weight", scale="weight_scale")
_SCHEMES: dict[str, Callable[[Stored], Layer]] = {
    "W8A8": _static,
    "W8A8_DYNAMIC": partial(_scaled, bits=8, inputs="dynamic"),
    # It has both sets of scales. Rounding by token is the more exact.
    "W8A8_MIX": partial(_scaled, bits=8, inputs="dynamic", spare=_STATIC_TENSORS),
    "W8A16": partial(_scaled, bits=8, inputs="float"),
    "W4A16": partial(_scaled, bits=4, inputs="float"),
    "W4A8_DYNAMIC": _w4a8,
    "WFP8AFP8_DYNAMIC": _fp8,
    "W8A8_MXFP8": partial(fp8_layer, scale="weight_scale", block=(1, MX_GROUP)),
    "W4A4_MXFP4": _mxfp4,
    "W4A8_MXFP": _mxfp4,
    "W4A16_MXFP4": _mxfp4,
}
