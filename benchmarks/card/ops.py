"""Single ops. Those that memory limits give bytes a second."""

from functools import partial

import torch
from torch.nn import functional

from benchmarks.card.card import Card
from benchmarks.card.shapes import Model
from dlpatch.kernels import contracts as ops


def attention_spec(card: Card, model: Model) -> ops.AttentionSpec:
    sizes = {"heads": model.heads, "kv_heads": model.kv_heads, "head_dim": model.head_dim}
    return ops.AttentionSpec(dtype=card.dtype, scale=model.head_dim**-0.5, **sizes)


def experts_spec(card: Card, model: Model) -> ops.ExpertsSpec:
    sizes = {"experts": model.experts, "hidden_size": model.hidden, "intermediate_size": model.inner}
    return ops.ExpertsSpec(dtype=card.dtype, **sizes)


def new_caches(card: Card, model: Model, blocks: int) -> list[torch.Tensor]:
    return [card.normal(blocks, card.block_size, model.kv_heads, model.head_dim) for _ in range(2)]


def _projections(card: Card, model: Model, tokens: int) -> list[torch.Tensor]:
    return [card.normal(tokens, n, model.head_dim) for n in (model.heads, model.kv_heads, model.kv_heads)]


def decode_attention(card: Card, model: Model, sequences: int) -> float:
    attend = card.context.build(ops.PagedAttention, attention_spec(card, model))
    batch, blocks = card.step([(card.plan.context - 1, 1)] * sequences)
    size = 2 * sum(batch.kv_lens) * model.kv_heads * model.head_dim * card.dtype.itemsize
    new = _projections(card, model, sequences)
    calls = [partial(attend, *new, *new_caches(card, model, blocks), batch) for _ in card.copies(size)]
    return size / card.seconds_each(calls, batch)


def norm(card: Card, model: Model) -> float:
    """Takes a prompt's rows. The few of a decode step would measure only the launch."""
    normalise = card.context.build(
        ops.AddRmsNorm, ops.NormSpec(dtype=card.dtype, size=model.hidden, eps=1e-6)
    )
    shape, weight = (card.plan.prompt, model.hidden), card.normal(model.hidden)
    size = 4 * card.plan.prompt * model.hidden * card.dtype.itemsize
    calls = [partial(normalise, card.normal(*shape), card.normal(*shape), weight) for _ in card.copies(size)]
    return size / card.seconds_each(calls)


def experts(card: Card, model: Model, tokens: int) -> float:
    """Counts the weights of each expert that a call uses once."""
    run = card.context.build(ops.Experts, experts_spec(card, model))
    stacks = [
        card.weight(model.experts, 2 * model.inner, model.hidden),
        card.weight(model.experts, model.hidden, model.inner),
    ]
    of_one = sum(stack[0].nbytes for stack in stacks)
    x, shares = card.normal(tokens, model.hidden), card.normal(tokens, model.top_k).float().softmax(-1)
    choices = [
        torch.rand(tokens, model.experts).topk(model.top_k).indices.int()
        for _ in card.copies(of_one * model.top_k)
    ]
    size = of_one * sum(len(ids.unique()) for ids in choices) / len(choices)
    return size / card.seconds_each(
        [partial(run, x, shares, ids.to(card.device), *stacks) for ids in choices]
    )


def prefill_against_torch(card: Card, model: Model) -> float:
    """Returns the speed of attention over one prompt, as a share of that of torch's fused attention."""
    attend = card.context.build(ops.PagedAttention, attention_spec(card, model))
    (batch, blocks), new = card.step([(0, card.plan.prompt)]), _projections(card, model, card.plan.prompt)
    own = partial(attend, *new, *new_caches(card, model, blocks), batch)
    # With the keys repeated for each head, torch has a fused kernel on every device that has one at all.
    by_head = [x.repeat_interleave(model.heads // x.shape[1], 1).transpose(0, 1)[None] for x in new]
    fused = partial(functional.scaled_dot_product_attention, *by_head, is_causal=True)
    theirs, ours = (card.seconds(lambda call=call: [call() for _ in range(8)]) for call in (fused, own))
    return theirs / ours
