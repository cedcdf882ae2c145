"""The gated delta rule, a token at a time."""

from __future__ import annotations

import torch
from torch import Tensor

from dlpatch.vendors.ascend.simulator.machine import Machine
from dlpatch.vendors.ascend.simulator.models.model import A2_A3, Results, model, require, require_indices

_LONGEST = 8


class _Tokens:
    """A call's tokens in float32, with a query and a key for each head of the values."""

    def __init__(
        self, query: Tensor, key: Tensor, value: Tensor, beta: Tensor, scale: float, *logs: Tensor
    ) -> None:
        repeats = value.shape[1] // key.shape[1]
        self._queries, self._keys = (x.float().repeat_interleave(repeats, 1) for x in (query, key))
        self._values, self._betas, self._scale = value.float(), beta.float(), scale
        self._decays = sum(logs, torch.zeros(*beta.shape, 1, dtype=torch.float32)).exp()
        self.outputs = torch.full_like(self._values, torch.nan)

    def take(self, token: int, state: Tensor) -> Tensor:
        key, state = self._keys[token, :, None], state * self._decays[token, :, None]
        lacking = self._values[token] - (state * key).sum(-1)
        state = state + (lacking * self._betas[token, :, None])[..., None] * key
        self.outputs[token] = (state * self._queries[token, :, None]).sum(-1) * self._scale
        return state


def _ranges(lengths: Tensor, tokens: int) -> list[range]:
    require(lengths.min() >= 0 and lengths.sum() == tokens, f"the lengths must add up to all {tokens} tokens")
    return [range(end - n, end) for n, end in zip(lengths.tolist(), lengths.cumsum(0).tolist(), strict=True)]


@model(A2_A3)
def npu_recurrent_gated_delta_rule(
    machine: Machine,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    state: Tensor,
    *,
    beta: Tensor,
    scale: float,
    actual_seq_lengths: Tensor,
    ssm_state_indices: Tensor,
    num_accepted_tokens: Tensor | None,
    g: Tensor | None,
    gk: Tensor | None,
) -> Results:
    """The kernel skips a sequence without tokens, and keeps the state in float32 within a sequence."""
    logs = ([] if g is None else [g[..., None]]) + ([] if gk is None else [gk])
    tokens, slots = _Tokens(query, key, value, beta, scale, *logs), ssm_state_indices.tolist()
    require_indices(ssm_state_indices, len(state), "ssm_state_indices")
    require(len(set(slots)) == len(slots), "tokens that share a slot would race")
    for index, own in enumerate(_ranges(actual_seq_lengths, len(query))):
        if not own:
            continue
        accepted = 1 if num_accepted_tokens is None else int(num_accepted_tokens[index])
        require(len(own) <= _LONGEST, f"a sequence of more than {_LONGEST} tokens overruns a buffer")
        require(1 <= accepted <= len(own), "num_accepted_tokens must be 1 to the sequence's length")
        current = state[slots[own[accepted - 1]]].float()
        for token in own:
            state[slots[token]] = current = tokens.take(token, current)
    return [tokens.outputs]


@model(A2_A3)
def npu_recurrent_gated_delta_rule_functional(
    machine: Machine,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    state: Tensor,
    *,
    beta: Tensor,
    scale: float,
    actual_seq_lengths: Tensor,
    ssm_state_indices: Tensor,
    num_accepted_tokens: Tensor | None,
    g: Tensor | None,
) -> Results:
    """The same on a copy of the state. op-plugin's test calls both forms."""
    copy = state.clone()
    [output] = npu_recurrent_gated_delta_rule.compute(
        *(machine, query, key, value, copy),
        beta=beta,
        scale=scale,
        actual_seq_lengths=actual_seq_lengths,
        ssm_state_indices=ssm_state_indices,
        num_accepted_tokens=num_accepted_tokens,
        g=g,
        gk=None,
    )
    return output, copy


@model(A2_A3)
def npu_chunk_gated_delta_rule(
    machine: Machine,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    beta: Tensor,
    initial_state: Tensor,
    actual_seq_lengths: Tensor,
    scale: float,
    g: Tensor | None,
) -> Results:
    """The kernel works in chunks, and rounds what it keeps of each to bfloat16. This does not."""
    require(not any((x.abs() > 1).any() for x in (query, key, beta)), "query, key and beta must be within 1")
    require(g is None or not (g > 0).any(), "g must not be above 0")
    tokens = _Tokens(query, key, value, beta, scale, *([] if g is None else [g[..., None]]))
    states = initial_state.float()
    for index, own in enumerate(_ranges(actual_seq_lengths, len(query))):
        require(own, "there is no model of a sequence without tokens")
        for token in own:
            states[index] = tokens.take(token, states[index])
    return tokens.outputs, states
