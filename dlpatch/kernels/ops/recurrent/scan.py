"""The selective state-space scan of Mamba2, and of the first Mamba."""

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

__all__ = ["ScanSpec", "SelectiveScan"]


@dataclass(frozen=True, kw_only=True)
class ScanSpec(RecurrentSpec):
    heads: int
    head_dim: int
    #: Consecutive heads share b and c.
    groups: int
    state_size: int
    #: The state is kept in float32, not in the spec's dtype.
    float32_state: bool = True
    #: `a` has a last axis of `state_size`, as in the first Mamba, whose heads are single channels.
    decay_by_channel: bool = False
    #: The time step is held within these bounds, after its softplus.
    dt_limit: tuple[float, float] | None = None

    @property
    def state_shape(self) -> tuple[int, ...]:
        return self.heads, self.head_dim, self.state_size

    @property
    def state_dtype(self) -> torch.dtype:
        return torch.float32 if self.float32_state else self.dtype


class SelectiveScan(Op[ScanSpec]):
    """Runs a selective state-space layer over x [tokens, heads, head_dim]. Returns the same shape.

    dt is [tokens, heads], and b and c are [tokens, groups, state_size]. a, d and dt_bias are [heads], in
    float32 or the spec's dtype, and a is below zero.

    state is [slots, heads, head_dim, state_size]. For each token, with the step softplus(dt + dt_bias), it
    decays by exp(a * step), gains step * x times b, and answers with state @ c + d * x.
    """

    name = "selective_scan"
    caches = ("state",)
    state_kind = RecurrentState()

    def __call__(
        self,
        x: Tensor,
        dt: Tensor,
        b: Tensor,
        c: Tensor,
        a: Tensor,
        d: Tensor,
        dt_bias: Tensor,
        state: Tensor,
        batch: Batch,
    ) -> Tensor:
        spec = self.spec

        def advance(past: Tensor, x: Tensor, dt: Tensor, b: Tensor, c: Tensor) -> tuple[Tensor, Tensor]:
            step = functional.softplus(dt + dt_bias)[..., None]
            step = step.clamp(*spec.dt_limit) if spec.dt_limit else step
            by_head = c, b, step * x, step * a.view(spec.heads, -1)
            # The axes become [rows, groups, heads of a group, tokens, dim].
            q, k, v, log_decay = (each.unflatten(2, (spec.groups, -1)).movedim(1, 3) for each in by_head)
            past = past.unflatten(1, (spec.groups, -1))
            if x.shape[1] == 1:
                new = torch.addcmul(past * log_decay.exp(), v.mT, k)
                output = q @ new.mT
            else:
                decay = Decay(log_decay)
                new, output = decay.update(past, k, v), decay.read(past, q) + decay.pairs(q, k) @ v
            return new.flatten(1, 2), output.flatten(1, 2).transpose(1, 2) + d[:, None] * x

        chunk = chunk_size(spec.decay_by_channel)
        return run_rows(advance, (x, dt, b, c), x.new_empty(x.shape), state, batch, spec.chain, chunk)

    @classmethod
    def tolerance(cls, dtype: torch.dtype) -> float:
        return 2 * super().tolerance(dtype)

    @classmethod
    def cases(cls, make: Inputs) -> Cases:
        plain = ScanSpec(dtype=make.dtype, heads=4, head_dim=64, groups=2, state_size=128)
        specs = [
            plain,
            replace(
                plain, heads=3, head_dim=7, groups=1, state_size=20, float32_state=False, dt_limit=(0.3, 1.5)
            ),
            replace(plain, heads=40, head_dim=1, groups=1, state_size=16, decay_by_channel=True),
            replace(plain, chain=3, float32_state=False),
        ]
        for variant, spec in enumerate(specs):
            for batch, slots, label in stateful_steps(make, spec, variant):
                dtype = make.dtype if variant % 2 else torch.float32
                yield spec, cls._arguments(make, spec, batch, slots, dtype), label

    @classmethod
    def trial(cls, make: Inputs, spec: ScanSpec) -> Cases:
        for batch, slots, label in stateful_trial(make, spec):
            yield spec, cls._arguments(make, spec, batch, slots, torch.float32), label

    @staticmethod
    def _arguments(
        make: Inputs, spec: ScanSpec, batch: Batch, slots: int, dtype: torch.dtype
    ) -> dict[str, Any]:
        tokens, heads = len(batch.slots), spec.heads
        b, c, _ = make.fused(tokens, (spec.groups, spec.groups, 1), spec.state_size)
        rates = (heads, spec.state_size) if spec.decay_by_channel else (heads,)
        return {
            "x": make.fused(tokens, (heads, 1), spec.head_dim)[0],
            "dt": make.normal(tokens, 2 * heads)[:, heads:],
            "b": b,
            "c": c,
            "a": -make.normal(*rates, scale=2, dtype=torch.float32).sub(2).exp().to(dtype),
            "d": make.normal(heads, dtype=dtype),
            "dt_bias": make.normal(heads, dtype=dtype),
            "state": make.normal(slots, *spec.state_shape, dtype=spec.state_dtype),
            "batch": batch,
        }
