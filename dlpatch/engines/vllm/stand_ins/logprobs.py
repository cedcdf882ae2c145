"""Stand-ins for the logprobs of answers and of prompts."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.functional import pad

from dlpatch.engines.vllm.stand_ins.step import spread

__all__ = ["compute_token_logprobs", "fill_logprob_token_ids", "get_prompt_logprobs_token_ids", "ranks"]


def compute_token_logprobs(logits: Tensor, token_ids: Tensor) -> Tensor:
    return logits.float().log_softmax(-1).gather(1, token_ids.long())


def ranks(
    output: Tensor,
    logits: Tensor,
    logits_stride: int,
    token_ids: Tensor,
    vocab_size: int,
    **launch_options: int,
) -> None:
    output.copy_((logits >= logits.gather(1, token_ids.long()[:, None])).sum(-1))


def fill_logprob_token_ids(
    token_ids: Tensor,
    token_ids_stride: int,
    is_valid: Tensor,
    is_valid_stride: int,
    sampled: Tensor,
    likeliest: Tensor,
    likeliest_stride: int,
    expanded_idx_mapping: Tensor,
    num_named: Tensor,
    named: Tensor,
    named_stride: int,
    NUM_TOPK: int,
    **launch_options: int,
) -> None:
    width, counts = token_ids.shape[1] - 1, num_named[expanded_idx_mapping, None]
    chosen = named[expanded_idx_mapping, :width]
    chosen = pad(chosen, (0, width - chosen.shape[1]))
    if NUM_TOPK:
        chosen = torch.where(counts > 0, chosen, pad(likeliest, (0, width - NUM_TOPK)))
    is_wanted = torch.arange(width, device=counts.device) < counts.masked_fill(counts == 0, NUM_TOPK)
    token_ids[:, 0], token_ids[:, 1:], is_valid[:, 1:] = sampled, chosen * is_wanted, is_wanted
    is_valid[:, 0].fill_(True)


def get_prompt_logprobs_token_ids(
    num_tokens: int,
    query_start_loc: Tensor,
    idx_mapping: Tensor,
    num_computed_tokens: Tensor,
    all_token_ids: Tensor,
) -> Tensor:
    requests, offsets = spread(query_start_loc, len(idx_mapping), num_tokens)
    states = idx_mapping[requests]
    following = (num_computed_tokens[states] + offsets + 1).clamp_(max=all_token_ids.shape[1] - 1)
    return all_token_ids[states, following].long()
