"""Sampling in plain torch, on any device. `logits` is float32 `[rows, vocabulary]`, changed in place.

Randomness comes from the host as one number a row, so no device needs a generator, and a seeded request
draws the same tokens whatever shares its batch.
"""

import random
from collections import Counter
from collections.abc import Sequence

import torch
from torch import Tensor

__all__ = ["apply_bitmask", "draw", "keep_min_p", "keep_top_k", "keep_top_p", "penalise", "uniform"]

_MINUS_INFINITY = float("-inf")
# Nearly every nucleus lies within this many tokens, and finding them costs a fraction of a full sort.
_LIKELY_NUCLEUS = 1024
# The largest fraction of a float32 total that is certain to stay below it.
_BELOW_ONE = 1 - 2**-23


def uniform(seed: int, position: int) -> float:
    """Returns the random number that a request with `seed` uses for the token at `position`."""
    return random.Random(f"{seed}/{position}").random()


def apply_bitmask(logits: Tensor, bitmask: Tensor) -> None:
    """Rules out each token whose bit is clear in a grammar's int32 `bitmask`, [rows, words of 32 tokens].

    The mask may be on the host or on the device. Tokens beyond the mask's width stay as they are.
    """
    # Imported late, because only a request with a grammar needs it.
    from xgrammar import apply_token_bitmask_inplace

    width = min(logits.shape[-1], 32 * bitmask.shape[-1])
    # The mask is decoded on the host, because xgrammar's other backends need Triton or shift bits, which
    # not every device can do.
    masked = logits if logits.is_cpu else torch.zeros(len(logits), width, dtype=torch.float32, device="cpu")
    apply_token_bitmask_inplace(masked, bitmask.cpu(), vocab_size=width, backend="cpu")
    if not logits.is_cpu:
        logits[:, :width].masked_fill_(masked.isinf().to(logits.device), -torch.inf)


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
        repeated = torch.tensor(tokens, dtype=torch.long).to(row.device)
        scores = row[repeated]
        row[repeated] = torch.where(scores > 0, scores / repetition, scores * repetition)
    if answer and (frequency or presence):
        counts = Counter(answer)
        costs = [frequency * count + presence for count in counts.values()]
        row[torch.tensor(list(counts), device=row.device)] -= torch.tensor(costs, device=row.device)


def keep_min_p(logits: Tensor, min_p: Sequence[float]) -> None:
    """Drops tokens less than `min_p` times as likely as the best. 0 keeps all."""
    if any(min_p):
        cutoff = logits.amax(-1, keepdim=True) + _column(min_p, logits).log()
        logits.masked_fill_(logits < cutoff, _MINUS_INFINITY)


def keep_top_k(logits: Tensor, top_k: Sequence[int]) -> None:
    """Keeps the `top_k` likeliest tokens, and any tied with the last. 0 or less keeps all."""
    counts = [k if 0 < k < logits.shape[-1] else 0 for k in top_k]
    if any(counts):
        count = torch.tensor(counts, device=logits.device)[:, None]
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


def draw(logits: Tensor, uniforms: Sequence[float]) -> Tensor:
    """Samples a token for each row, by inverting its distribution at the row's number from [0, 1)."""
    probabilities = logits.softmax(-1)
    cumulative = probabilities.cumsum(-1)
    target = _column(uniforms, logits).clamp(max=_BELOW_ONE) * cumulative[:, -1:]
    # A device's parallel sum may step up at a token of probability zero.
    return ((cumulative > target) & (probabilities > 0)).to(torch.int32).argmax(-1)


def _column(values: Sequence[float], like: Tensor) -> Tensor:
    return torch.tensor(values, dtype=torch.float32, device=like.device)[:, None]
