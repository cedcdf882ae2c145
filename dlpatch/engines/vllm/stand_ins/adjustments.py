"""Stand-ins that change logits in place, by a request's grammar, penalties, biases and bad words."""

from __future__ import annotations

import torch
from torch import Tensor

from dlpatch.engines.shared import sampling
from dlpatch.engines.vllm.stand_ins.step import known

__all__ = ["apply_bad_words", "apply_grammar_bitmask", "apply_logit_bias", "apply_penalties", "bincount"]

_MINUS_INFINITY = float("-inf")


def apply_grammar_bitmask(
    logits: Tensor,
    logits_stride: int,
    mask_places: Tensor,
    cu_num_logits: Tensor,
    bitmask: Tensor,
    bitmask_stride: int,
    vocab_size: int,
    MASK_STRIDE: int,
    **launch_options: int,
) -> None:
    requests, depths = mask_places.long() // MASK_STRIDE, mask_places.long() % MASK_STRIDE
    rows = cu_num_logits[requests] + depths
    # The last row takes the masks of drafts that were not scheduled.
    masks = bitmask.new_full((len(logits) + 1, bitmask.shape[1]), -1)
    masks[rows.masked_fill(rows >= cu_num_logits[requests + 1], len(logits))] = bitmask
    sampling.apply_bitmask(logits, masks[:-1])


def bincount(
    expanded_idx_mapping: Tensor,
    all_token_ids: Tensor,
    prompt_len: Tensor,
    prefill_len: Tensor,
    prompt_bin_mask: Tensor,
    output_bin_counts: Tensor,
    max_prefill_len: int,
) -> None:
    columns = torch.arange(max_prefill_len, device=all_token_ids.device)
    # One request at a time, since each takes as much memory as a row of logits.
    for state in expanded_idx_mapping.long().split(1):
        tokens, in_prompt = all_token_ids[state, :max_prefill_len], columns < prompt_len[state, None]
        in_answer = ~in_prompt & (columns < prefill_len[state, None])
        output_bin_counts[state] = _count(tokens, in_answer, output_bin_counts.shape[1])
        prompt_bin_mask[state] = sampling.pack_bits(
            _count(tokens, in_prompt, 32 * prompt_bin_mask.shape[1]) > 0
        )


def apply_penalties(
    logits: Tensor,
    expanded_idx_mapping: Tensor,
    token_ids: Tensor,
    expanded_local_pos: Tensor,
    repetition_penalty: Tensor,
    frequency_penalty: Tensor,
    presence_penalty: Tensor,
    prompt_bin_mask: Tensor,
    output_bin_counts: Tensor,
) -> None:
    states, (rows, width) = expanded_idx_mapping, logits.shape
    counts = output_bin_counts[states, :width]
    if most_drafts := int(expanded_local_pos.max()) if known.num_drafts is None else known.num_drafts:
        back = torch.arange(most_drafts, device=logits.device)
        drafts = token_ids[(torch.arange(rows, device=logits.device)[:, None] - back).clamp_(min=0)]
        counts = counts + _count(drafts, back < expanded_local_pos[:, None], width)
    in_answer, repetition = counts > 0, repetition_penalty[states, None]
    is_repeated = in_answer | sampling.unpack_bits(prompt_bin_mask[states])[:, :width]
    scores = torch.where(
        is_repeated, torch.where(logits > 0, logits / repetition, logits * repetition), logits
    )
    logits.copy_(
        scores - frequency_penalty[states, None] * counts - presence_penalty[states, None] * in_answer
    )


def apply_logit_bias(
    logits: Tensor,
    expanded_idx_mapping: Tensor,
    pos: Tensor,
    num_allowed_token_ids: Tensor,
    allowed_token_ids: Tensor,
    num_logit_bias: Tensor,
    logit_bias_token_ids: Tensor,
    logit_bias: Tensor,
    min_lens: Tensor,
    num_stop_token_ids: Tensor,
    restore_when_all_masked: Tensor,
    stop_token_ids: Tensor,
    check_all_masked_rows: bool = False,
) -> None:
    states, width = expanded_idx_mapping, logits.shape[1]

    def listed(table: Tensor, counts: Tensor) -> tuple[Tensor, Tensor]:
        return table[states], torch.arange(table.shape[1], device=logits.device) < counts[states, None]

    allowed, is_listed = listed(allowed_token_ids, num_allowed_token_ids)
    logits.masked_fill_((_count(allowed, is_listed, width) == 0) & is_listed[:, :1], _MINUS_INFINITY)
    biased, is_listed = listed(logit_bias_token_ids, num_logit_bias)
    logits.scatter_add_(1, biased.long() * is_listed, logit_bias[states].masked_fill_(~is_listed, 0))
    stops, is_listed = listed(stop_token_ids, num_stop_token_ids)
    is_banned = _count(stops, is_listed & (pos + 1 < min_lens[states])[:, None], width) > 0
    if check_all_masked_rows:
        # A grammar that is complete allows only an end, which `min_tokens` must then not hold back.
        has_others = logits.masked_fill(is_banned, _MINUS_INFINITY).amax(-1) > _MINUS_INFINITY
        is_banned &= (has_others | (restore_when_all_masked[states] == 0))[:, None]
    logits.masked_fill_(is_banned, _MINUS_INFINITY)


def apply_bad_words(
    logits: Tensor,
    expanded_idx_mapping: Tensor,
    bad_word_token_ids: Tensor,
    bad_word_offsets: Tensor,
    num_bad_words: Tensor,
    all_token_ids: Tensor,
    prompt_len: Tensor,
    total_len: Tensor,
    input_ids: Tensor,
    expanded_local_pos: Tensor,
    max_num_bad_words: int,
) -> None:
    states, device, tokens = expanded_idx_mapping, logits.device, bad_word_token_ids[expanded_idx_mapping]
    (rows, capacity), depths = tokens.shape, expanded_local_pos[:, None]
    is_word = torch.arange(max_num_bad_words, device=device) < num_bad_words[states, None]
    ends = bad_word_offsets[states, 1 : max_num_bad_words + 1].long().masked_fill_(~is_word, capacity)
    # The words lie end to end. Each token but a word's last is compared with one of the answer's last tokens.
    columns = torch.arange(capacity, device=device).repeat(rows, 1)
    words = torch.searchsorted(ends, columns, right=True).clamp_(max=max_num_bad_words - 1)
    back = ends.gather(1, words) - 1 - columns
    places = total_len[states, None] + depths - back
    accepted = all_token_ids[states[:, None], places.clamp(0, all_token_ids.shape[1] - 1)]
    drafted = input_ids[(torch.arange(1, rows + 1, device=device)[:, None] - back).clamp_(0, rows - 1)]
    differs = (torch.where(back <= depths, drafted, accepted) != tokens) | (places < prompt_len[states, None])
    would_end = is_word & (_count(words, differs & (back > 0), max_num_bad_words) == 0)
    last_tokens = tokens.gather(1, (ends - 1).clamp_(min=0))
    logits.masked_fill_(_count(last_tokens, would_end, logits.shape[1]) > 0, _MINUS_INFINITY)


def _count(values: Tensor, mask: Tensor, width: int) -> Tensor:
    """Counts, for each row, how often each number below `width` is among its values under `mask`."""
    # Placeholders of images and of drafts lie outside the vocabulary.
    mask = mask & (values >= 0) & (values < width)
    counts = torch.zeros(len(values), width, dtype=torch.int32, device=values.device)
    return counts.scatter_add_(1, values.long() * mask, mask.int())
