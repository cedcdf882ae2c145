"""Sampling on any device, without a wait. `logits` is float32 `[rows, vocabulary]`, and may change."""

from collections import Counter
from collections.abc import Sequence

import torch
from torch import Tensor

from dlpatch.engines.shared.context import Context
from dlpatch.kernels.contracts import Draw, SamplingSpec, TopKTopP
from dlpatch.kernels.transfer import upload

__all__ = [
    "apply_bitmask",
    "argmax",
    "build_kernels",
    "draw",
    "keep_min_p",
    "pack_bits",
    "penalise",
    "truncate",
    "unpack_bits",
]

_MINUS_INFINITY = float("-inf")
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


def keep_min_p(logits: Tensor, min_p: Tensor) -> None:
    """Drops tokens less than `min_p` times as likely as the best. 0 keeps all."""
    logits.masked_fill_(logits < logits.amax(-1, keepdim=True) + min_p[:, None].log(), _MINUS_INFINITY)


def truncate(
    context: Context, logits: Tensor, top_k: Tensor | None, top_p: Tensor | None, max_k: int | None = None
) -> Tensor:
    """Runs the op `top_k_top_p`, and returns its result. A `top_k` of the vocabulary's size keeps all."""
    if top_k is None and top_p is None:
        return logits
    op = context.build(TopKTopP, _spec(context, logits.shape[-1]))
    return op(logits, None if top_k is None else top_k.int(), None if top_p is None else top_p.float(), max_k)


def draw(context: Context, logits: Tensor, seeds: Tensor, positions: Tensor) -> Tensor:
    """Samples a token for each row, with the random numbers of the row's seed and position."""
    return context.build(Draw, _spec(context, logits.shape[-1]))(logits, seeds, positions)


def build_kernels(context: Context, vocabulary: int) -> None:
    """Has the vendor's sampling kernels tried now, and not in the step of the first request that draws."""
    for contract in (TopKTopP, Draw):
        if vocabulary and context.dispatcher.offers(contract):
            context.build(contract, _spec(context, vocabulary))


def _spec(context: Context, vocabulary: int) -> SamplingSpec:
    return SamplingSpec(dtype=getattr(torch, context.limits.dtypes[0]), vocabulary=vocabulary)
