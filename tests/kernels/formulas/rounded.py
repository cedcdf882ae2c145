"""Caches whose rows carry their own factors."""

import numpy as np
import torch

_LEVELS = {"turbo2": (0.4528, 1.5104), "turbo4": (0.2451, 0.7560, 1.3439, 2.1519)}
_BITS = {"int8": 8, "int4": 4, "fp8_e4m3": 8, "fp8_e5m2": 8, "turbo4": 4, "turbo2": 2}
_FLOATS = {"fp8_e4m3": torch.float8_e4m3fn, "fp8_e5m2": torch.float8_e5m2}


def _turned(x):
    matrix = torch.ones(1, 1, dtype=x.dtype)
    while len(matrix) < x.shape[-1]:
        matrix = torch.kron(matrix, torch.tensor([[1, 1], [1, -1]], dtype=x.dtype) / 2**0.5)
    return x @ matrix


def _levels(name):
    return torch.tensor(sorted([*_LEVELS[name], *(-level for level in _LEVELS[name])]), dtype=torch.float64)


def as_cached(x, name):
    """Returns rows as a cache of that format gives them back."""
    x = x.double()
    if name in _FLOATS:
        largest = torch.finfo(_FLOATS[name]).max
        return x.clamp(-largest, largest).to(_FLOATS[name]).double()
    if name not in _LEVELS:
        least = x.amin(-1, keepdim=True)
        step = (x.amax(-1, keepdim=True) - least) / (2 ** _BITS[name] - 1)
        return ((x - least) / step).nan_to_num().round() * step + least
    x, levels = _turned(x), _levels(name)
    spread = x.square().mean(-1, keepdim=True).sqrt()
    nearest = levels[((x / spread).nan_to_num()[..., None] - levels).abs().argmin(-1)] * spread
    if name == "turbo4":
        left = x - nearest
        nearest = nearest + left.sign() * left.square().mean(-1, keepdim=True).sqrt()
    return _turned(nearest)


def encode_rows(spec, x):
    return [(as_cached(x, spec.format) - x).norm(dim=-1)]


def _decoded(row, name, size):
    data, bits = row.numpy(), _BITS[name]
    number = int.from_bytes((data.astype(np.int64) + 128).astype(np.uint8).tobytes(), "little")
    codes = torch.tensor([(number >> place * bits) % 2**bits for place in range(size)])
    if name in _FLOATS:
        return codes.to(torch.uint8).view(_FLOATS[name]).double()
    a, b = map(float, data[-8:].copy().view(np.float32))
    if name not in _LEVELS:
        return codes.double() * a + b
    levels = _levels(name)
    signs = codes // len(levels) * 2 - 1 if name == "turbo4" else 0
    return _turned(levels[codes % len(levels)] * a + signs * b)


def expand_cache(spec, cache, plain, batch):
    size, window = cache.shape[1], spec.sliding_window
    if window and batch.tree_mask is not None:
        window += batch.tree_mask.shape[1]
    for table, new, total in zip(batch.block_table.tolist(), batch.query_lens, batch.kv_lens, strict=True):
        for position in range(max(0, total - new - window + 1) if window else 0, total):
            place = table[position // size], position % size
            for head, row in enumerate(cache[place].view(spec.heads, -1)):
                plain[place][head] = _decoded(row, spec.format, spec.size)
    return [cache, plain]
