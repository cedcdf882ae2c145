"""Stand-ins that make a step's tokens and positions, and that record what it has sampled."""

from __future__ import annotations

import torch
from torch import Tensor

from dlpatch.engines.vllm.stand_ins.step import known, num_tokens, spread, store

__all__ = [
    "combine_sampled_and_draft_tokens",
    "expand_idx_mapping",
    "get_num_sampled_and_rejected",
    "post_update",
    "post_update_num_computed_tokens",
    "prepare_pos_seq_lens",
    "prepare_prefill_inputs",
]


def prepare_prefill_inputs(
    input_ids: Tensor,
    next_prefill_tokens: Tensor,
    idx_mapping: Tensor,
    query_start_loc: Tensor,
    all_token_ids: Tensor,
    prefill_len: Tensor,
    num_computed_tokens: Tensor,
) -> None:
    count, last_column = len(idx_mapping), all_token_ids.shape[1] - 1
    computed, lengths = num_computed_tokens[idx_mapping], prefill_len[idx_mapping]
    is_prefilling = computed < lengths
    requests, offsets = spread(query_start_loc, count, num_tokens(query_start_loc, count))
    tokens = all_token_ids[idx_mapping[requests], (computed[requests] + offsets).clamp_(max=last_column)]
    ids = input_ids[: len(tokens)]
    ids.copy_(torch.where(is_prefilling[requests], tokens, ids))
    # A drafter also reads the tokens that follow a chunk.
    ahead = torch.arange(len(next_prefill_tokens), device=ids.device)[:, None]
    ahead = ahead + computed + _lengths(query_start_loc, count)
    following = all_token_ids[idx_mapping, ahead.clamp(max=last_column)] * (ahead < lengths)
    next_prefill_tokens[:, idx_mapping] = torch.where(
        is_prefilling, following, next_prefill_tokens[:, idx_mapping]
    )


def prepare_pos_seq_lens(
    idx_mapping: Tensor, query_start_loc: Tensor, num_computed_tokens: Tensor, pos: Tensor, seq_lens: Tensor
) -> None:
    count, computed = len(idx_mapping), num_computed_tokens.index_select(0, idx_mapping)
    total = num_tokens(query_start_loc, count)
    if total == count:
        pos[:count].copy_(computed)
        torch.add(computed, 1, out=seq_lens[:count])
    else:
        requests, offsets = spread(query_start_loc, count, total)
        pos[:total], seq_lens[:count] = (
            computed[requests] + offsets,
            computed + _lengths(query_start_loc, count),
        )
    seq_lens[count:].zero_()


def combine_sampled_and_draft_tokens(
    input_ids: Tensor,
    idx_mapping: Tensor,
    last_sampled_tokens: Tensor,
    query_start_loc: Tensor,
    seq_lens: Tensor,
    prefill_len: Tensor,
    draft_tokens: Tensor,
    cu_num_logits: Tensor,
    num_logits: int,
    num_new_sampled_tokens: int = 1,
) -> Tensor:
    assert num_new_sampled_tokens == 1, "Only diffusion models sample another number, and they are refused."
    count = len(idx_mapping)
    tokens = last_sampled_tokens.take(idx_mapping)
    if known.is_decode:
        input_ids[:count].copy_(tokens)
        return torch.arange(count, device=tokens.device)
    rows = query_start_loc[1 : count + 1].long() - 1
    answered = seq_lens[:count] - prefill_len[idx_mapping]
    is_new = answered > 0
    if num_logits > count:
        requests, depths = spread(cu_num_logits, count, num_logits)
        drafts = (_lengths(cu_num_logits, count) - 1)[requests]
        rows = rows[requests] - drafts + depths
        drafted = draft_tokens[idx_mapping[requests], (depths - 1).clamp_(min=0)]
        tokens = torch.where(depths > 0, drafted, tokens[requests])
        # Drafts may follow the last token of a prefill, which is in place already.
        is_new = answered[requests] > drafts * (depths == 0)
    input_ids[rows] = torch.where(is_new, tokens.to(input_ids.dtype), input_ids[rows])
    return rows


def get_num_sampled_and_rejected(
    num_sampled: Tensor,
    seq_lens: Tensor,
    cu_num_logits: Tensor,
    idx_mapping: Tensor,
    prefill_len: Tensor,
    single_token: bool = False,
) -> tuple[Tensor, Tensor]:
    if known.is_decode:
        return num_sampled.fill_(1), torch.zeros_like(num_sampled)
    count = len(idx_mapping)
    has_sampled = seq_lens[:count] >= prefill_len[idx_mapping]
    num_sampled.copy_(has_sampled if single_token else num_sampled * has_sampled)
    return num_sampled, (_lengths(cu_num_logits, count) - num_sampled) * has_sampled


def post_update(
    idx_mapping: Tensor,
    num_computed_tokens: Tensor,
    last_sampled_tokens: Tensor,
    output_bin_counts: Tensor | None,
    sampled_tokens: Tensor,
    num_sampled: Tensor,
    num_rejected: Tensor,
    query_start_loc: Tensor | None,
    all_token_ids: Tensor,
    total_len: Tensor,
    draft_tokens: Tensor | None = None,
    draft_tokens_out: Tensor | None = None,
) -> None:
    states, width = idx_mapping, sampled_tokens.shape[1]
    if known.is_decode and query_start_loc is not None:
        tokens, context = sampled_tokens.view(-1), all_token_ids.shape[1]
        # A step that was launched before its request ended may find the context full.
        columns = total_len.take(states).clamp_(max=context - 1)
        all_token_ids.view(-1).index_copy_(0, torch.add(columns, states, alpha=context), tokens.int())
        last_sampled_tokens.index_copy_(0, states, sampled_tokens)
        total_len.index_add_(0, states, num_sampled)
        num_computed_tokens.index_add_(0, states, num_sampled)
        if output_bin_counts is not None:
            places = torch.add(tokens, states, alpha=output_bin_counts.shape[1])
            output_bin_counts.view(-1).index_add_(0, places, num_sampled)
        return
    if query_start_loc is None:
        # A pipeline's earlier stages hear of tokens later, when some of the requests have left.
        is_present = idx_mapping >= 0
        states, num_sampled, progress = (
            states * is_present,
            num_sampled * is_present,
            -num_rejected * is_present,
        )
    else:
        progress = _lengths(query_start_loc, len(states)) - num_rejected
    num_computed_tokens.index_add_(0, states, progress)

    depths, rows = torch.arange(width, device=states.device), states[:, None]
    is_sampled, columns = depths < num_sampled[:, None], total_len[rows] + depths
    context = all_token_ids.shape[1]
    store(all_token_ids, rows * context + columns, sampled_tokens, is_sampled & (columns < context))
    total_len.index_add_(0, states, num_sampled)
    last = (
        sampled_tokens
        if width == 1
        else sampled_tokens.gather(1, (num_sampled[:, None].long() - 1).clamp_(min=0))
    )
    store(last_sampled_tokens, rows, last, is_sampled[:, :1])
    if output_bin_counts is not None:
        places = rows * output_bin_counts.shape[1] + sampled_tokens * is_sampled
        output_bin_counts.view(-1).index_add_(0, places.flatten(), is_sampled.flatten().int())
    if draft_tokens is not None and draft_tokens_out is not None:
        places = rows * draft_tokens.shape[1] + torch.arange(draft_tokens.shape[1], device=states.device)
        store(draft_tokens_out, places, draft_tokens, (idx_mapping[:, None] >= 0).expand_as(places))


def post_update_num_computed_tokens(
    idx_mapping: Tensor, num_computed_tokens: Tensor, query_start_loc: Tensor
) -> None:
    num_computed_tokens.index_add_(0, idx_mapping, _lengths(query_start_loc, len(idx_mapping)))


def expand_idx_mapping(
    idx_mapping: Tensor, total_num_logits: int, cu_num_logits: Tensor, max_expand_len: int
) -> tuple[Tensor, Tensor]:
    requests, depths = spread(cu_num_logits, len(idx_mapping), total_num_logits)
    return idx_mapping[requests], depths.int()


def _lengths(starts: Tensor, count: int) -> Tensor:
    return starts[1 : count + 1] - starts[:count]
