"""The stand-ins' sums, in float32, by other routes than dlpatch's reference takes."""

import torch
from torch.nn import functional

from tests.vendors.stand_ins.checks import within


def rms_norm(x, weight, eps):
    return functional.rms_norm(x.float(), weight.shape, weight.float(), eps).to(x.dtype)


def gated(x, activation):
    half = x.shape[-1] // 2
    assert x.shape[-1] == 2 * half
    return (activation(x[..., :half].float()) * x[..., half:].float()).to(x.dtype)


def quantise_rows(x):
    scale = x.float().abs().amax(1) / 127
    return (x.float() / scale[:, None]).nan_to_num(0).round().to(torch.int8), scale


def gather_pages(cache, blocks, length):
    """Returns the first `length` tokens of a cache that is [blocks, tokens, heads, dim]."""
    needed = -(-length // cache.shape[1])
    assert 0 < needed <= len(blocks), f"{length} tokens do not fit {len(blocks)} blocks"
    return cache[within(blocks[:needed], len(cache))].flatten(0, 1)[:length]


def attend(query, keys, values, scale, causal, left=-1, cap=0.0):
    """Attends within one sequence, [tokens, heads, dim]. The last query lines up with the last key."""
    assert query.shape[1] % keys.shape[1] == 0 and (not causal or len(query) <= len(keys))
    share = query.shape[1] // keys.shape[1]
    keys, values = (x.float().repeat_interleave(share, 1).transpose(0, 1) for x in (keys, values))
    scores = query.float().transpose(0, 1) @ keys.mT * scale
    if cap:
        scores = (scores / cap).tanh() * cap
    num_cached_tokens = scores.shape[2] - scores.shape[1]
    visible = torch.ones(scores.shape[1:], dtype=torch.bool)
    visible = visible.tril(num_cached_tokens) if causal else visible
    visible = visible.triu(num_cached_tokens - left) if left >= 0 else visible
    return (scores.where(visible, -torch.inf).softmax(-1) @ values).transpose(0, 1).to(query.dtype)


def choose_experts(scores, top_k, normalise, groups=1, top_groups=1, bias=None):
    """Returns weights and expert ids. A group counts its best expert, or with a bias its two best."""
    choice_scores = scores.clone() if bias is None else scores + bias
    if groups > 1:
        grouped = choice_scores.view(len(choice_scores), groups, -1)
        ranking = grouped.sort(descending=True).values[..., : 1 if bias is None else 2].sum(-1)
        grouped[ranking.argsort(descending=True).argsort() >= top_groups] = -torch.inf
    ids = choice_scores.argsort(descending=True)[:, :top_k]
    weights = scores.take_along_dim(ids, 1)
    return weights / weights.sum(1, keepdim=True) if normalise else weights, ids.int().contiguous()
