"""What all recurrent ops share: how the rows of a batch take their states, and leave them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

import torch
from torch import Tensor

from dlpatch.kernels.batch import Batch
from dlpatch.kernels.inputs import Inputs
from dlpatch.kernels.op import Spec

__all__ = ["RecurrentSpec", "Starts", "run_rows", "starts_of", "stateful_steps", "stateful_trial"]

# A row's state can take megabytes, and a step holds several copies of it.
_ROWS_AT_ONCE = 64


@dataclass(frozen=True, kw_only=True)
class RecurrentSpec(Spec):
    #: The most rows of one token that continue one another in a step: one more than the number of drafts.
    chain: int = 1


#: Takes states [rows, ...] and inputs [rows, tokens, ...]. Returns the new states, and the outputs.
Advance = Callable[..., tuple[Tensor, Tensor]]


@dataclass(frozen=True)
class Starts:
    """Where the rows of a step start, and where they end. Each is [rows], on the device."""

    reads: Tensor
    writes: Tensor
    #: The row has no earlier tokens, so it starts from zeros.
    is_fresh: Tensor
    #: The row reads what the row before it writes.
    follows: Tensor


def starts_of(batch: Batch) -> Starts:
    """Derives the starts once a step, in a way that a graph can record."""
    if Starts not in batch.memo:
        assert batch.state_reads is not None and batch.state_writes is not None, (
            "The batch has no state slots."
        )
        reads, writes = batch.state_reads.long(), batch.state_writes.long()
        is_fresh = batch.device_kv_lens == batch.device_query_starts.diff()
        follows = torch.cat((torch.zeros_like(is_fresh[:1]), reads[1:] == writes[:-1])) & ~is_fresh
        batch.memo[Starts] = Starts(reads, writes, is_fresh, follows)
    starts: Starts = batch.memo[Starts]
    return starts


def _runs(batch: Batch) -> Iterator[slice]:
    """Yields, in order, each row of several tokens alone, and rows of one token together."""
    first = 0
    for new, run in groupby(batch.query_lens):
        stop, step = first + len(list(run)), _ROWS_AT_ONCE if new == 1 else 1
        yield from (slice(row, min(row + step, stop)) for row in range(first, stop, step))
        first = stop


def run_rows(
    advance: Advance,
    inputs: Sequence[Tensor],
    output: Tensor,
    state: Tensor,
    batch: Batch,
    chain: int,
    chunk: int,
) -> Tensor:
    """Fills `output` and updates `state`. `advance` gets float32, and at most `chunk` tokens of a row."""
    for rows in _runs(batch):
        starts, count = starts_of(batch), rows.stop - rows.start
        by_row = (count, *[1] * (state.ndim - 1))
        # A slot may hold NaN from its last owner, which a product with zero would keep.
        current = state[starts.reads[rows]].float().masked_fill(starts.is_fresh[rows].view(by_row), 0)
        first, stop = batch.query_starts[rows.start], batch.query_starts[rows.stop]
        for begin in range(first, stop, chunk * count):
            tokens = slice(begin, min(begin + chunk * count, stop))
            given = [x[tokens].float().unflatten(0, (count, -1)) for x in inputs]
            new, result = advance(current, *given)
            # Each round settles one more row of every chain. The number of rounds is fixed, for graphs.
            for _ in range(min(chain, count) - 1):
                before = torch.cat((current[:1], new[:-1].to(state.dtype).float()))
                new, result = advance(torch.where(starts.follows[rows].view(by_row), before, current), *given)
            output[tokens], current = result.flatten(0, 1), new
        state[starts.writes[rows]] = current.to(state.dtype)
    return output


def _with_slots(make: Inputs, batch: Batch, moves: bool) -> Batch:
    """Gives each row a scattered slot. With `moves`, every other row leaves its state in another one."""
    own, other = (make.shuffled(1, 2 * len(batch))[0].int() + 1).view(2, -1) if batch else [batch.slots] * 2
    writes = torch.where(torch.arange(len(batch)) % 2 == 0, other, own) if moves else own.clone()
    return batch.replace(state_reads=own.clone(), state_writes=writes)


def _drafts(make: Inputs, chain: int) -> Batch:
    """Returns chains of drafts beside a plain row. The first starts from a slot that its last row writes."""
    lengths = [*((20 + n, 1) for n in range(chain)), (7, 1), *((n, 1) for n in range(chain - 1))]
    writes = torch.arange(len(lengths), 0, -1, dtype=torch.int32)
    reads = writes.roll(1)
    reads[0], reads[chain] = writes[chain - 1], writes[chain]
    reads[chain + 1 :][:1] = 0
    return make.batch(lengths, make.limits.block_size(16)).replace(state_reads=reads, state_writes=writes)


def stateful_steps(make: Inputs, spec: RecurrentSpec, variant: int) -> Iterator[tuple[Batch, int, str]]:
    """Yields each kind of step with state slots, the number of slots that it needs, and a label."""
    if spec.chain > 1:
        yield _drafts(make, spec.chain), 2 * spec.chain + 1, "chains of drafts"
        return
    for index, (batch, _, label) in enumerate(make.batches(variant), variant):
        yield _with_slots(make, batch, moves=index % 2 == 1), 2 * len(batch) + 2, label.partition(",")[0]


def stateful_trial(make: Inputs, spec: RecurrentSpec) -> Iterator[tuple[Batch, int, str]]:
    """Yields the steps of a trial, as `stateful_steps` does."""
    for batch, _, label in make.trial_batches():
        yield _with_slots(make, batch, moves=False), 2 * len(batch) + 2, label
    if spec.chain > 1:
        yield from stateful_steps(make, spec, 0)
