"""Functions that `triton.language` lacks, or has only through one maker's library."""

import triton
import triton.language as tl

__all__ = ["activate", "nearest", "softplus", "tanh"]


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    return 2 / (1 + tl.exp(-2 * x)) - 1


@triton.jit
def softplus(x: tl.tensor) -> tl.tensor:
    small = tl.exp(-tl.abs(x))
    # The sum with one would lose the digits of a small term.
    series = small * (1 - small * (0.5 - small * (1 / 3 - small / 4)))
    return tl.maximum(x, 0.0) + tl.where(small < 0.03, series, tl.log(1 + small))


@triton.jit
def nearest(x: tl.tensor) -> tl.tensor:
    """Rounds to a whole number, and a tie to the even one, as torch does."""
    up = tl.floor(x + 0.5)
    return tl.where(up - x == 0.5, 2 * tl.floor(up * 0.5), up)


@triton.jit
def activate(x: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    if KIND == "silu":
        result = x / (1 + tl.exp(-x))
    elif KIND == "sigmoid":
        result = 1 / (1 + tl.exp(-x))
    elif KIND == "gelu":
        result = 0.5 * x * (1 + tl.erf(x * 0.7071067811865476))
    else:
        tl.static_assert(KIND == "gelu_tanh")
        result = x / (1 + tl.exp(-1.5957691216057308 * (x + 0.044715 * x * x * x)))
    return result
