"""A decaying state in torch's ops, for the scan and wherever CANN's ops for the delta rule do not serve.

The host pays for each op that it launches. So all that does not depend on the state is computed for many
chunks at once, and a chain of drafts is one chunk.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from dlpatch.kernels.ops.recurrent.decay import Decay, chunk_size
from dlpatch.kernels.transfer import upload
from dlpatch.vendors.ascend.kernels.attention_steps import joined
from dlpatch.vendors.ascend.kernels.recurrent.runs import Run

__all__ = ["Terms", "advance"]

#: Bounds of the chunks that are computed at once: their number, and their decays between pairs of tokens.
_MOST_CHUNKS = 32
_MOST_DECAYS = 1 << 24


class Terms(NamedTuple):
    """What tokens bring to the state, each in float32 and as [tokens, heads, size]."""

    query: Tensor
    key: Tensor
    value: Tensor
    log_decay: Tensor
    #: With it, a token stores only this share of what the state lacks of its value.
    beta: Tensor | None = None

    def in_chunks(self, count: int, is_real: Tensor | None = None) -> Terms:
        """Returns [chunks, key heads, heads of a key head, tokens, size]. Padding leaves a state as it is."""
        query, key, *rest = self
        if is_real is not None:
            rest = [None if x is None else x * is_real.view(-1, 1, 1) for x in rest]
        heads = key.shape[1]

        def arranged(x: Tensor) -> Tensor:
            return x.reshape(count, len(x) // count, heads, -1, x.shape[-1]).movedim(1, 3)

        return Terms(*(x if x is None else arranged(x) for x in (query, key, *rest)))  # type: ignore[arg-type]


def _by_token(chunks: Tensor) -> Tensor:
    return chunks.movedim(3, 1).flatten(2, 3)


@cache
def _doublings(size: int, device: torch.device) -> Sequence[Tensor]:
    """Returns the identity, then for each size of diagonal block the corners that join pairs of them."""
    order = torch.arange(size, device="cpu")
    blocks = [order >> step for step in range((size - 1).bit_length())]
    corners = [(block[:, None] == block + 1) & (block % 2 == 0) for block in blocks]
    return upload(torch.stack([order[:, None] == order, *corners]), device, torch.float32).unbind()


def _inverse(lower: Tensor) -> Tensor:
    """Inverts the identity plus the part of `lower` below its diagonal."""
    identity, first, *corners = _doublings(lower.shape[-1], lower.device)
    inverse = identity - lower * first
    for corner in corners:
        inverse = inverse - inverse @ (lower * corner) @ inverse
    return inverse


def _one_token(state: Tensor, terms: Terms) -> Tensor:
    query, key, value, log_decay, beta = terms
    state.mul_(log_decay.exp())
    stored = value if beta is None else beta * (value - key @ state.mT)
    return query @ state.addcmul_(stored.mT, key).mT


def _one_chunk(state: Tensor, terms: Terms) -> tuple[Tensor, Tensor]:
    """Returns the states after a chunk for each, and the output of each chunk's last token."""
    query, key, stored, log_decay, beta = terms
    decay = Decay(log_decay)
    if beta is not None:
        stored = _inverse(beta * decay.pairs(key, key)) @ (beta * (stored - decay.read(state, key)))
    state = decay.update(state, key, stored)
    return state, query[..., -1:, :] @ state.mT


def _many_chunks(states: list[Tensor], owners: Sequence[int], terms: Terms) -> Tensor:
    """Takes each chunk, in order, into the state of its owner."""
    query, key, value, log_decay, beta = terms
    decay, sums = Decay(log_decay), log_decay.cumsum(-2)
    left = sums.exp()
    faded = key * (sums[..., -1:, :] - sums).exp()
    erased = None
    if beta is not None:
        inverse = _inverse(beta * decay.pairs(key, key))
        value, erased = inverse @ (beta * value), inverse @ (beta * key * left)
    starts, stored = [], []
    for chunk, owner in enumerate(owners):
        starts.append(states[owner])
        stored.append(value[chunk] if erased is None else value[chunk] - erased[chunk] @ starts[-1].mT)
        states[owner] = (stored[-1].mT @ faded[chunk]).addcmul_(starts[-1], left[chunk, ..., -1:, :])
    return decay.read(torch.stack(starts), query) + decay.pairs(query, key) @ torch.stack(stored)


def _chains(run: Run) -> tuple[Tensor, Tensor]:
    """Returns a chunk for each row, of its chain up to itself, and which of those tokens are not padding."""
    if "chains" not in run.memo:
        back = torch.arange(run.chain - 1, -1, -1, dtype=torch.int32, device=run.device)
        rows, firsts = run.order[:, None] - back, run.firsts[:, None]
        run.memo["chains"] = rows.maximum(firsts).flatten(), (rows >= firsts).float()
    found: tuple[Tensor, Tensor] = run.memo["chains"]
    return found


def _chunks(run: Run, size: int) -> tuple[list[int], Tensor, Tensor, Tensor]:
    """Returns each chunk's row and tokens, which of those are not padding, and each token's place."""
    if (name := ("chunks", size)) not in run.memo:
        owners: list[int] = []
        tokens: list[int] = []
        places: list[int] = []
        for row, length in enumerate(run.lengths):
            first = len(places)
            places += range(len(tokens), len(tokens) + length)
            tokens += [*range(first, first + length), *[first] * (-length % size)]
            owners += [row] * -(-length // size)
        is_real = torch.zeros(len(tokens), dtype=torch.float32, device="cpu")
        is_real[places] = 1
        by_chunk = upload(tokens, run.device, torch.int32), upload(is_real, run.device)
        run.memo[name] = (
            owners,
            *(x.view(-1, size) for x in by_chunk),
            upload(places, run.device, torch.int32),
        )
    found: tuple[list[int], Tensor, Tensor, Tensor] = run.memo[name]
    return found


def advance(
    state: Tensor,
    run: Run,
    inputs: Sequence[Tensor],
    terms_of: Callable[..., Terms],
    key_heads: int,
    by_channel: bool,
) -> Tensor:
    """Updates `state` with the run's `inputs`, and returns [tokens, heads, size] in the first one's dtype."""
    states, dtype = run.load(state).float().unflatten(1, (key_heads, -1)), inputs[0].dtype
    if run.is_decode:
        if run.chain == 1:
            output = _one_token(states, terms_of(*inputs).in_chunks(len(run)))
        else:
            tokens, is_real = _chains(run)
            terms = terms_of(*(x.index_select(0, tokens) for x in inputs))
            states, output = _one_chunk(states, terms.in_chunks(len(run), is_real))
        run.store(state, states)
        return _by_token(output)[:, 0].to(dtype)
    size, current, outputs = chunk_size(by_channel), list(states), []
    owners, tokens, is_real, places = _chunks(run, size)
    decays = state.shape[1] * size * size * (state.shape[-1] if by_channel else 1)
    step = max(1, min(_MOST_CHUNKS, _MOST_DECAYS // decays))
    for first in range(0, len(owners), step):
        part = slice(first, first + step)
        terms = terms_of(*(x.index_select(0, tokens[part].flatten()) for x in inputs))
        output = _many_chunks(current, owners[part], terms.in_chunks(len(owners[part]), is_real[part]))
        outputs.append(_by_token(output).flatten(0, 1).to(dtype))
    run.store(state, torch.stack(current))
    return joined(outputs).index_select(0, places)
