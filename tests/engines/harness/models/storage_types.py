"""The float types that numpy lacks, and safetensors files that hold them.

An array of such a type has one field, which holds its bits and is named as safetensors names the type.
"""

import json

import numpy as np

BFLOAT16 = np.dtype([("BF16", "<u2")])
FLOAT8 = np.dtype([("F8_E4M3", "u1")])


def cast(values, dtype: str) -> np.ndarray:
    if dtype != "bfloat16":
        return np.array(values, dtype, order="C")
    bits = np.array(values, np.float32, order="C").view(np.uint32)
    return np.asarray((bits + 0x8000) >> 16, np.uint16).view(BFLOAT16)


def widen(array) -> np.ndarray:
    """Returns float32 values."""
    if array.dtype == BFLOAT16:
        return (array["BF16"].astype(np.uint32) << 16).view(np.float32)
    return array.astype(np.float32)


def serialise(arrays: dict) -> bytes:
    """Returns a safetensors file."""
    header, start = {"__metadata__": {"format": "pt"}}, 0
    # The widest types come first, so that every tensor is aligned.
    names = sorted(arrays, key=lambda name: (-arrays[name].itemsize, name))
    for name in names:
        array = arrays[name]
        (kind,) = array.dtype.names or [f"{array.dtype.kind.upper()}{8 * array.itemsize}"]
        header[name] = {"dtype": kind, "shape": array.shape, "data_offsets": [start, start + array.nbytes]}
        start += array.nbytes
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    return b"".join([len(text).to_bytes(8, "little"), text, *(arrays[name].tobytes() for name in names)])
