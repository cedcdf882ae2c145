"""The formats of a rounded row: its codes, packed from the low bits up, and then two float32 factors.

A byte is stored less 128, as int8. The codes are padded to a multiple of four bytes. With the factors a and
b, a code c stands for a * first[c] + b * second[c], from the format's `tables`. A format without factors
stands for first[c]. A turned format stores the row times the orthonormal Walsh-Hadamard matrix.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from functools import cache
from itertools import pairwise
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional

__all__ = ["FORMATS", "Format", "FormatName", "hadamard"]

FormatName = Literal["int8", "int4", "fp8_e4m3", "fp8_e5m2", "turbo4", "turbo2"]

_TINY = 1e-30
# The levels with the least squared error for a standard normal value (Lloyd and Max), by bits.
_LEVELS = {2: (0.4528, 1.5104), 3: (0.2451, 0.7560, 1.3439, 2.1519)}


@cache
def hadamard(size: int, device: torch.device) -> Tensor:
    """Returns the orthonormal matrix, which is its own inverse."""
    signs = [[1 - 2 * ((row & column).bit_count() % 2) for column in range(size)] for row in range(size)]
    return torch.tensor(signs, dtype=torch.float32, device="cpu").mul(size**-0.5).to(device)


class Format(ABC):
    bits: int
    has_factors = True
    is_turned = False

    @abstractmethod
    def tables(self) -> Tensor:
        """Returns float32 [2, codes], on the host."""

    @abstractmethod
    def _round(self, x: Tensor) -> tuple[Tensor, ...]:
        """Returns the codes of float32 rows, as floats, and then each factor."""

    def code_bytes(self, size: int) -> int:
        return -(-size * self.bits // 32) * 4

    def row_bytes(self, size: int) -> int:
        return self.code_bytes(size) + 8 * self.has_factors

    def fits(self, size: int) -> bool:
        return not (self.is_turned and size & (size - 1))

    def encode(self, x: Tensor) -> Tensor:
        """Returns the int8 rows of x [..., size]."""
        x, size, each = x.float(), x.shape[-1], 8 // self.bits
        codes, *factors = self._round(x @ hadamard(size, x.device) if self.is_turned else x)
        if missing := self.code_bytes(size) * each - size:
            codes = functional.pad(codes, (0, missing))
        packed = codes[..., ::each] - 128
        for place in range(1, each):
            packed = packed + codes[..., place::each] * (1 << place * self.bits)
        parts = [packed.to(torch.int8), *([torch.cat(factors, -1).view(torch.int8)] if factors else [])]
        return torch.cat(parts, -1)

    def decode(self, rows: Tensor, size: int) -> Tensor:
        """Returns the float32 values of int8 rows."""
        width = self.code_bytes(size)
        stored = rows[..., :width].int().flatten() + 128

        def looked_up(table: Tensor) -> Tensor:
            return table.index_select(0, stored).view(*rows.shape[:-1], width * 8 // self.bits)[..., :size]

        first, second = _by_byte(self, rows.device)
        x = looked_up(first)
        if self.has_factors:
            a, b = (
                rows[..., width:]
                .clone(memory_format=torch.contiguous_format)
                .view(torch.float32)
                .chunk(2, -1)
            )
            x = x * a + looked_up(second) * b
        return x @ hadamard(size, x.device) if self.is_turned else x


@cache
def _by_byte(kind: Format, device: torch.device) -> tuple[Tensor, ...]:
    """Returns each table with a row for each byte, so that no device needs to shift bits."""
    shifts = torch.arange(0, 8, kind.bits, device="cpu")
    codes = (torch.arange(256, device="cpu")[:, None] >> shifts) % (1 << kind.bits)
    return tuple(table[codes].to(device) for table in kind.tables())


class _Integers(Format):
    """Equal steps from a row's least value to its greatest."""

    def __init__(self, bits: int) -> None:
        self.bits = bits

    def tables(self) -> Tensor:
        codes = torch.arange(1 << self.bits, dtype=torch.float32, device="cpu")
        return torch.stack((codes, torch.ones_like(codes)))

    def _round(self, x: Tensor) -> tuple[Tensor, ...]:
        least, last = x.amin(-1, keepdim=True), (1 << self.bits) - 1
        step = (x.amax(-1, keepdim=True) - least) / last
        return ((x - least) / step.clamp(min=_TINY)).round().clamp(0, last), step, least


class _Floats(Format):
    """FP8 without a scale, which saturates. It is worked out in float32, so a device needs no such dtype."""

    bits, has_factors = 8, False

    def __init__(self, dtype: torch.dtype, mantissa_bits: int, least_exponent: int) -> None:
        self._dtype, self._mantissa_bits, self._least = dtype, mantissa_bits, least_exponent

    def tables(self) -> Tensor:
        values = torch.arange(256, dtype=torch.uint8, device="cpu").view(self._dtype).float()
        return torch.stack((values.nan_to_num(0, 0, 0), torch.zeros_like(values)))

    def _round(self, x: Tensor) -> tuple[Tensor, ...]:
        size = x.abs().clamp(max=torch.finfo(self._dtype).max)
        # Beside a power of two, both exponents give the same code.
        exponent = size.clamp(min=2.0**self._least).log2().floor().clamp(min=self._least)
        steps = (size * torch.exp2(self._mantissa_bits - exponent)).round()
        return ((exponent - self._least) * (1 << self._mantissa_bits) + steps + (x < 0).float() * 128,)


class _Turbo(Format):
    """TurboQuant: a turned row is close to normal. A further bit may give the sign of what rounding left."""

    is_turned = True

    def __init__(self, level_bits: int, has_sign: bool) -> None:
        self.bits, self._has_sign = level_bits + has_sign, has_sign
        self._levels = sorted(sign * level for level in _LEVELS[level_bits] for sign in (-1, 1))

    def tables(self) -> Tensor:
        signs = (-1.0, 1.0) if self._has_sign else (0.0,)
        return torch.tensor([(level, sign) for sign in signs for level in self._levels], device="cpu").T

    def _round(self, x: Tensor) -> tuple[Tensor, ...]:
        spread = (x * x).mean(-1, keepdim=True).sqrt()
        unit = x / spread.clamp(min=_TINY)
        codes, left = torch.zeros_like(x), unit - self._levels[0]
        for lower, upper in pairwise(self._levels):
            is_above = (unit > (lower + upper) / 2).float()
            codes, left = codes + is_above, left - is_above * (upper - lower)
        if not self._has_sign:
            return codes, spread, torch.zeros_like(spread)
        codes = codes + (left >= 0).float() * len(self._levels)
        return codes, spread, spread * (left * left).mean(-1, keepdim=True).sqrt()


FORMATS: dict[FormatName, Format] = {
    "int8": _Integers(8),
    "int4": _Integers(4),
    "fp8_e4m3": _Floats(torch.float8_e4m3fn, 3, -6),
    "fp8_e5m2": _Floats(torch.float8_e5m2, 2, -14),
    "turbo4": _Turbo(3, has_sign=True),
    "turbo2": _Turbo(2, has_sign=False),
}
