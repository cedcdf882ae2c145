"""The gated delta rule of Qwen3-Next and Qwen3.5, and Kimi-Linear's, whose decay is by channel."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from dlpatch.kernels.batch import Batch
from dlpatch.kernels.inputs import Inputs
from dlpatch.kernels.op import Cases, Op
from dlpatch.kernels.ops.recurrent.decay import Decay, chunk_size
from dlpatch.kernels.ops.recurrent.rows import RecurrentSpec, run_rows, stateful_steps, stateful_trial
from dlpatch.kernels.state import RecurrentState

__all__ = ["GatedDelta", "GatedDeltaSpec"]


@dataclass(frozen=True, kw_only=True)
class GatedDeltaSpec(RecurrentSpec):
    #: Consecutive value heads share a head of the query and the key.
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    #: The state is kept in float32, not in the spec's dtype.
    float32_state: bool = True
    #: Each channel of a key has its own decay.
    decay_by_channel: bool = False
    #: With this number below zero, the log decay is floor * sigmoid(exp(a_log) * (dt + dt_bias)).
    decay_floor: float | None = None
    #: Beta is this times the sigmoid of its logit.
    beta_scale: float = 1.0

    @property
    def state_shape(self) -> tuple[int, ...]:
        return self.value_heads, self.value_dim, self.key_dim

    @property
    def state_dtype(self) -> torch.dtype:
        return torch.float32 if self.float32_state else self.dtype


def _inverse(lower: Tensor) -> Tensor:
    """Inverts the identity plus the part of `lower` below its diagonal, by doubling inverted blocks.

    Devices lack a triangular solve, and the series of powers overflows when tokens repeat.
    """
    order = torch.arange(lower.shape[-1], device=lower.device)
    inverse, size = (order[:, None] == order).float(), 1
    while size < len(order):
        block = order // size
        joins = (block[:, None] == block + 1) & (block % 2 == 0)
        inverse, size = inverse - inverse @ (lower * joins) @ inverse, 2 * size
    return inverse


class GatedDelta(Op[GatedDeltaSpec]):
    """Runs linear attention by the gated delta rule. Returns [tokens, value_heads, value_dim].

    query and key are [tokens, key_heads, key_dim], and value is [tokens, value_heads, value_dim]. The op
    divides query and key by sqrt(their sum of squares + 1e-6), and the query also by sqrt(key_dim). dt and
    the logits of beta are [tokens, value_heads]. a_log and dt_bias are [value_heads]. With a decay by
    channel, dt and dt_bias have a last axis of key_dim. Those four are in float32 or the spec's dtype.

    state is [slots, value_heads, value_dim, key_dim]. For each token, it decays by
    exp(-exp(a_log) * softplus(dt + dt_bias)), gains beta * (value - state @ key) times the key, and answers
    with state @ query.
    """

    name = "gated_delta"
    caches = ("state",)
    state_kind = RecurrentState()

    def log_decay(self, dt: Tensor, a_log: Tensor, dt_bias: Tensor) -> Tensor:
        """Returns float32, in the shape of dt."""
        rate, step = a_log.float().exp(), dt.float() + dt_bias
        rate = rate[:, None] if self.spec.decay_by_channel else rate
        floor = self.spec.decay_floor
        return -rate * functional.softplus(step) if floor is None else floor * torch.sigmoid(rate * step)

    @staticmethod
    def normalised(x: Tensor) -> Tensor:
        """Returns queries or keys of length one, in float32."""
        wide = x.float()
        return wide * torch.rsqrt(wide.square().sum(-1, keepdim=True) + 1e-6)

    def __call__(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        dt: Tensor,
        beta: Tensor,
        a_log: Tensor,
        dt_bias: Tensor,
        state: Tensor,
        batch: Batch,
    ) -> Tensor:
        spec = self.spec

        def advance(
            past: Tensor, q: Tensor, k: Tensor, v: Tensor, dt: Tensor, beta: Tensor
        ) -> tuple[Tensor, Tensor]:
            decay = self.log_decay(dt, a_log, dt_bias)
            by_head = [
                self.normalised(q) * spec.key_dim**-0.5,
                self.normalised(k),
                v,
                decay if spec.decay_by_channel else decay[..., None],
                spec.beta_scale * beta.sigmoid()[..., None],
            ]
            # The axes become [rows, key heads, value heads of a key head, tokens, dim].
            grouped = (x.unflatten(2, (spec.key_heads, -1)).movedim(1, 3) for x in by_head)
            step = _one_token if v.shape[1] == 1 else _chunk
            new, output = step(past.unflatten(1, (spec.key_heads, -1)), *grouped)
            return new.flatten(1, 2), output.flatten(1, 2).transpose(1, 2)

        inputs, chunk = (query, key, value, dt, beta), chunk_size(spec.decay_by_channel)
        return run_rows(advance, inputs, value.new_empty(value.shape), state, batch, spec.chain, chunk)

    @classmethod
    def tolerance(cls, dtype: torch.dtype) -> float:
        return 2 * super().tolerance(dtype)

    @classmethod
    def cases(cls, make: Inputs) -> Cases:
        plain = GatedDeltaSpec(dtype=make.dtype, key_heads=1, value_heads=2, key_dim=128, value_dim=128)
        small = replace(plain, key_heads=2, key_dim=32, value_dim=48)
        specs = [
            plain,
            replace(small, value_heads=6, key_dim=20, value_dim=7, float32_state=False, beta_scale=2.0),
            replace(small, decay_by_channel=True),
            replace(plain, chain=4, float32_state=False),
            replace(small, chain=2, decay_by_channel=True, decay_floor=-5.0),
        ]
        for variant, spec in enumerate(specs):
            for batch, slots, label in stateful_steps(make, spec, variant):
                dtype = torch.float32 if variant % 2 else make.dtype
                yield spec, cls._arguments(make, spec, batch, slots, dtype), label

    @classmethod
    def trial(cls, make: Inputs, spec: GatedDeltaSpec) -> Cases:
        for batch, slots, label in stateful_trial(make, spec):
            yield spec, cls._arguments(make, spec, batch, slots, make.dtype), label

    @staticmethod
    def _arguments(
        make: Inputs, spec: GatedDeltaSpec, batch: Batch, slots: int, dtype: torch.dtype
    ) -> dict[str, Any]:
        tokens, heads = len(batch.slots), spec.value_heads
        query, key, _ = make.fused(tokens, (spec.key_heads, spec.key_heads, 1), spec.key_dim)
        gates = (heads, spec.key_dim) if spec.decay_by_channel else (heads,)
        return {
            "query": query,
            "key": key,
            "value": make.fused(tokens, (heads, 1), spec.value_dim)[0],
            "dt": make.normal(tokens, *gates, dtype=dtype),
            "beta": make.normal(tokens, 2 * heads, dtype=dtype)[:, heads:],
            # Some heads forget within a token, and others keep all of a prompt.
            "a_log": torch.linspace(-4, 2, heads).to(dtype),
            "dt_bias": make.normal(*gates, dtype=dtype),
            "state": make.normal(slots, *spec.state_shape, scale=0.3, dtype=spec.state_dtype),
            "batch": batch,
        }


def _one_token(
    state: Tensor, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor
) -> tuple[Tensor, Tensor]:
    state = state * log_decay.exp()
    state = torch.addcmul(state, (beta * (v - k @ state.mT)).mT, k)
    return state, q @ state.mT


def _chunk(
    state: Tensor, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor
) -> tuple[Tensor, Tensor]:
    decay = Decay(log_decay)
    # What a token stores depends on what the chunk's earlier tokens have stored.
    stored = _inverse(beta * decay.pairs(k, k)) @ (beta * (v - decay.read(state, k)))
    return decay.update(state, k, stored), decay.read(state, q) + decay.pairs(q, k) @ stored
