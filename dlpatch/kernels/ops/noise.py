"""Random numbers that are a hash of a seed and a position, computed where those tensors are.

So no device needs a generator, the host need not know a position, and a seeded request gets the same numbers
on every device, whatever shares its batch.
"""

from torch import Tensor

__all__ = ["MULTIPLIERS", "STRIDE", "exponentials", "random_words", "uniforms"]

#: Odd, and below 2**31, so that their product with a 32-bit word fits int64.
MULTIPLIERS = (0x2C9277B5, 0x5BD1E36B)
STRIDE = 0x61C88647
_WORD = 0xFFFFFFFF
# The largest float32 below 1.
_BELOW_ONE = 1 - 2**-24


def random_words(seeds: Tensor, positions: Tensor, columns: Tensor) -> Tensor:
    """Returns int64 [rows, n], from 0 to 2**32 - 1.

    `seeds` and `positions` are integers [rows]. `columns`, [n] or [rows, n], says which numbers are wanted.
    """
    seeds = seeds.long()
    keys = _mix(_mix(seeds & _WORD) + (seeds >> 32) * STRIDE)
    keys = _mix(keys + (positions.long() & _WORD) * STRIDE)
    return _mix(keys[:, None] ^ _mix(columns.long() * STRIDE))


def uniforms(words: Tensor) -> Tensor:
    """Turns random words into float32, strictly between 0 and 1."""
    return words.float().add_(0.5).mul_(2**-32).clamp_(max=_BELOW_ONE)


def exponentials(words: Tensor) -> Tensor:
    """Returns positive numbers of mean 1. The small ones, which decide a draw, have all their digits."""
    return uniforms(words).neg_().log1p_().neg_()


def _mix(words: Tensor) -> Tensor:
    """Spreads each of the low 32 bits over all 32."""
    words = words & _WORD
    for multiplier in MULTIPLIERS:
        words = (words ^ (words >> 16)) * multiplier & _WORD
    return words ^ (words >> 16)
