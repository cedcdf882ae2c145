"""Sampling in plain torch, on any device. `logits` is float32 `[rows, vocabulary]`, changed in place.

Only `keep_top_p` waits for the device.
"""

from collections import Counter
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from dlpatch.engines.shared.noise import exponentials
from dlpatch.kernels.transfer import upload

__all__ = [
    "apply_bitmask",
    "argmax",
    "draw",
    "keep_min_p",
    "keep_top_k",
    "keep_top_p",
    "pack_bits",
    "penalise",
    "unpack_bits",
]

_MINUS_INFINITY = float("-inf")
# Nearly every nucleus lies within this many tokens, and finding them costs a fraction of a full sort.
_LIKELY_NUCLEUS = 1024
# About the square root of a large vocabulary.
_GROUP = 256
# The bits of an int32.
_BITS = [*(1 << bit for bit in range(31)), -(1 << 31)]


def apply_bitmask(logits: Tensor, bitmask: Tensor) -> None:
    """Rules out each token whose bit is clear in a grammar's int32 `bitmask`, [rows, words of 32 tokens].

    The mask may be on the host or on the device. Tokens beyond the mask's width stay as they are.
    """
    width = min(logits.shape[-1], 32 * bitmask.shape[-1])
    if logits.is_cpu:
        # Imported late, because only a request with a grammar needs it.
        from xgrammar import apply_token_bitmask_inplace

        apply_token_bitmask_inplace(logits, bitmask, vocab_size=width, backend="cpu")
        return
    words = upload(bitmask, logits.device) if bitmask.is_cpu else bitmask
    logits[:, :width].masked_fill_(~unpack_bits(words)[:, :width], _MINUS_INFINITY)


def unpack_bits(words: Tensor) -> Tensor:
    """Turns int32 [rows, n] into bool [rows, 32 * n], lowest bit first."""
    return ((words[:, :, None] & upload(_BITS, words.device, torch.int32)) != 0).flatten(1)


def pack_bits(bits: Tensor) -> Tensor:
    """Undoes `unpack_bits`."""
    return (bits.view(len(bits), -1, 32) * upload(_BITS, bits.device, torch.int32)).sum(-1).int()


def argmax(logits: Tensor) -> Tensor:
    # On the host, NumPy's argmax is vectorised and torch's is not.
    return torch.from_numpy(logits.numpy().argmax(-1)) if logits.is_cpu else logits.argmax(-1)


def penalise(
    row: Tensor,
    prompt: Sequence[int],
    answer: Sequence[int],
    repetition: float,
    frequency: float,
    presence: float,
) -> None:
    """Applies the three penalties to one row. Only the repetition penalty counts the prompt's tokens."""
    if repetition != 1:
        # Image placeholders may lie outside the vocabulary.
        tokens = [token for token in {*prompt, *answer} if token < len(row)]
        repeated = upload(tokens, row.device, torch.long)
        scores = row[repeated]
        row[repeated] = torch.where(scores > 0, scores / repetition, scores * repetition)
    if answer and (frequency or presence):
        counts = Counter(answer)
        costs = [frequency * count + presence for count in counts.values()]
        row[upload(list(counts), row.device)] -= upload(costs, row.device, row.dtype)


def keep_min_p(logits: Tensor, min_p: Sequence[float]) -> None:
    """Drops tokens less than `min_p` times as likely as the best. 0 keeps all."""
    if any(min_p):
        cutoff = logits.amax(-1, keepdim=True) + _column(min_p, logits).log()
        logits.masked_fill_(logits < cutoff, _MINUS_INFINITY)


def keep_top_k(logits: Tensor, top_k: Sequence[int]) -> None:
    """Keeps the `top_k` likeliest tokens, and any tied with the last. 0 or less keeps all."""
    counts = [k if 0 < k < logits.shape[-1] else 0 for k in top_k]
    if any(counts):
        count = upload(counts, logits.device)[:, None]
        cutoff = logits.topk(max(counts)).values.gather(-1, (count - 1).clamp(min=0))
        logits.masked_fill_((logits < cutoff) & (count > 0), _MINUS_INFINITY)


def keep_top_p(logits: Tensor, top_p: Sequence[float]) -> None:
    """Keeps the fewest likeliest tokens whose probability reaches `top_p`. 1 keeps all."""
    if all(p >= 1 for p in top_p):
        return
    wanted = _column(top_p, logits)
    limited = wanted < 1
    probabilities = logits.softmax(-1)
    best = probabilities.topk(min(_LIKELY_NUCLEUS, logits.shape[-1])).values
    if (limited & (best.sum(-1, keepdim=True) < wanted)).any():
        best = probabilities.sort(descending=True).values
    last = (best.cumsum(-1) < wanted).sum(-1, keepdim=True).clamp(max=best.shape[-1] - 1)
    logits.masked_fill_((probabilities < best.gather(-1, last)) & limited, _MINUS_INFINITY)


def draw(logits: Tensor, seeds: Tensor, positions: Tensor) -> Tensor:
    """Samples a token for each row, with the random numbers of the row's seed and position.

    The winner has the largest probability divided by an exponential number, so rounding changes it only at a
    near tie. Inverting the cumulative sum would pass every rounding error on to all later tokens. To need few
    numbers, it draws a group of tokens first, and then one of that group.
    """
    rows, width = logits.shape
    groups = -(-width // _GROUP)
    numbers = exponentials(seeds, positions, torch.arange(_GROUP + groups, device=logits.device))
    probabilities = pad(logits.softmax(-1), (0, groups * _GROUP - width)).view(rows, groups, _GROUP)
    group = (probabilities.sum(-1) / numbers[:, _GROUP:]).argmax(-1)
    members = probabilities[torch.arange(rows, device=logits.device), group]
    return group * _GROUP + (members / numbers[:, :_GROUP]).argmax(-1)


def _column(values: Sequence[float], like: Tensor) -> Tensor:
    return upload(values, like.device, torch.float32)[:, None]
