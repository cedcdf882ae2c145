"""How one layer is quantised, whatever format stores it. Weights are rounded to the nearest level."""

import re
import zlib
from dataclasses import dataclass

import numpy as np

from tests.engines.harness.models.storage_types import cast, widen

BLOCK = 128
# The size of each code without its sign, by the number of bits.
_FLOATS = {
    4: np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6]),
    8: np.array([m / 512 if e == 0 else (8 + m) * 2.0 ** (e - 10) for e in range(16) for m in range(8)])[:-1],
}


@dataclass(frozen=True)
class Scheme:
    bits: int
    #: The inputs that share a scale, or "channel", "tensor" or "block".
    group: int | str = "channel"
    #: "int", "float", or "mx" for floats whose scales are powers of two.
    kind: str = "int"
    symmetric: bool = True
    #: "dynamic", "static", or "asymmetric" for static inputs with a zero point.
    inputs: str | None = None
    #: Whether the inputs of a group are scattered, as by GPTQ's `desc_act`.
    reordered: bool = False
    #: ModelSlim's name, where the other fields do not decide it.
    label: str | None = None

    @property
    def rounds_inputs(self):
        """Formats of floats run weight-only."""
        return self.kind == "int" and self.inputs is not None

    @property
    def op(self):
        if self.kind != "int":
            return f"fp{self.bits}_linear"
        static = "static_" if self.inputs in ("static", "asymmetric") else ""
        return f"{static}w{self.bits}a{8 if self.inputs else 16}_linear"


@dataclass(frozen=True)
class Layer:
    """A rounded weight. Integer levels and zeros are signed, and the levels of floats are their bits."""

    name: str
    scheme: Scheme
    levels: np.ndarray
    scales: np.ndarray
    zeros: np.ndarray
    #: The group of each input.
    groups: np.ndarray
    #: The float32 weight that all this stands for.
    values: np.ndarray
    bias: np.ndarray | None
    input_scale: float
    input_zero: int


def round_layer(name, weight, bias, scheme, scale_dtype, input_range=None) -> Layer:
    outputs, inputs = weight.shape
    rows, width = {"channel": (1, inputs), "tensor": (outputs, inputs), "block": (BLOCK, BLOCK)}.get(
        scheme.group, (1, scheme.group)
    )
    random = _random_by_input(name)
    low, high = input_range or (-random.uniform(2.5, 4), random.uniform(3, 5))
    order = random.permutation(inputs) if scheme.reordered else np.arange(inputs)
    groups = (np.argsort(order) // width).astype(np.int32)

    def extreme(function):
        by_row = function.reduceat(weight[:, order], np.arange(0, inputs, width), axis=1)
        return function.reduceat(by_row, np.arange(0, outputs, rows), axis=0)

    def spread(values):
        return values[np.arange(outputs) // rows][:, groups]

    scales, zeros = _scales(scheme, extreme(np.minimum), extreme(np.maximum), scale_dtype)
    steps = spread(scales)
    if scheme.kind == "int":
        half = 2 ** (scheme.bits - 1)
        levels = np.clip(np.rint(weight / steps) + spread(zeros), -half, half - 1).astype(np.int16)
        values = (levels - spread(zeros)) * steps
    else:
        sizes = _FLOATS[scheme.bits]
        codes = np.searchsorted((sizes[1:] + sizes[:-1]) / 2, np.abs(weight / steps))
        levels = (codes + (weight < 0) * 2 ** (scheme.bits - 1)).astype(np.uint8)
        values = np.copysign(sizes[codes], weight) * steps
    if scheme.inputs == "asymmetric":
        input_scale = (high - low) / 255
        input_zero = round(-128 - low / input_scale)
    else:
        input_scale, input_zero = max(-low, high) / (127 if scheme.kind == "int" else 448), 0
    values = values.astype(np.float32)
    return Layer(name, scheme, levels, scales, zeros, groups, values, bias, input_scale, input_zero)


def _random_by_input(name):
    """Calibration gives the layers that read the same input the same range and order."""
    reader = re.sub(r"\.([qkv]_proj|q_a_proj|kv_a_proj_with_mqa|gate_proj|up_proj|w1|w3)$", "", name)
    return np.random.RandomState(zlib.crc32(reader.encode()))


def _scales(scheme, low, high, dtype):
    largest, half = np.maximum(np.maximum(-low, high), 1e-3), 2 ** (scheme.bits - 1)
    zeros = np.zeros(low.shape, np.int16)
    if scheme.kind == "mx":
        return np.exp2(np.ceil(np.log2(largest / _FLOATS[scheme.bits][-1]))).astype(np.float32), zeros
    if scheme.kind == "float":
        return widen(cast(largest / 448, dtype)), zeros
    if scheme.symmetric:
        return widen(cast(largest / (half - 0.5), dtype)), zeros
    scales = widen(cast(np.maximum(high - low, 1e-3) / (2 * half - 1), dtype))
    # GPTQ's first convention cannot store the lowest zero point.
    return scales, np.clip(np.rint(-low / scales) - half, 1 - half, half - 1).astype(np.int16)


def pack(unsigned, bits, axis, word=np.int32, order=None):
    """Packs neighbours along an axis into words, the first in the lowest bits unless `order` says which."""
    count = 8 * np.dtype(word).itemsize // bits
    fields = np.moveaxis(unsigned, axis, -1).astype(np.uint32)
    fields = fields.reshape(len(fields), -1, count)[..., order or slice(None)]
    words = np.bitwise_or.reduce(fields << np.arange(count, dtype=np.uint32) * bits, axis=-1)
    return np.ascontiguousarray(np.moveaxis(words, -1, axis).astype(word))


def exponents(scales):
    """Returns MX scales as they are stored."""
    return (np.log2(scales) + 127).astype(np.uint8)
