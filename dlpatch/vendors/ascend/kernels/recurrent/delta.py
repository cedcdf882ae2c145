"""The gated delta rule: CANN's op for decode and its op for prompts where each serves, and else torch's."""

from __future__ import annotations

import logging
from functools import cache

import torch
import torch_npu
from torch import Tensor

from dlpatch.kernels import fallbacks
from dlpatch.kernels.contracts import Batch, GatedDelta, GatedDeltaSpec
from dlpatch.kernels.limits import Limits
from dlpatch.vendors.ascend.kernels.attention_steps import joined
from dlpatch.vendors.ascend.kernels.recurrent.recurrence import Terms, advance
from dlpatch.vendors.ascend.kernels.recurrent.runs import Run, runs_of
from dlpatch.vendors.ascend.kernels.support import limits, unsupported

__all__ = ["NpuGatedDelta"]

_LONGEST_CHAIN = 8
_EPSILON = 1e-6


def _unfit_for_decode(spec: GatedDeltaSpec) -> str | None:
    return unsupported(
        spec,
        "npu_recurrent_gated_delta_rule",
        (spec.dtype is torch.bfloat16, "bfloat16 only"),
        # Rounding the state at each token would undo what float32 was chosen for.
        (not spec.float32_state, "a state in bfloat16, not in float32"),
        (max(spec.value_heads, spec.key_dim, spec.value_dim) <= 256, "at most 256 heads of up to 256"),
        (limits().decays_by_channel or not spec.decay_by_channel, "a decay by channel only from CANN 9"),
        (spec.chain <= _LONGEST_CHAIN, f"at most {_LONGEST_CHAIN - 1} drafts"),
    )


def _unfit_for_prompts(spec: GatedDeltaSpec) -> str | None:
    return unsupported(
        spec,
        "npu_chunk_gated_delta_rule",
        (spec.dtype is torch.bfloat16, "bfloat16 only"),
        (
            spec.value_heads <= 64 and max(spec.key_dim, spec.value_dim) <= 128,
            "at most 64 heads of up to 128",
        ),
        (not spec.decay_by_channel, "no decay by channel"),
        (spec.beta_scale <= 1, "a beta up to 1"),
    )


@cache
def _filled(size: int, value: float, device: torch.device) -> Tensor:
    return torch.full((size,), value, dtype=torch.float32, device=device)


def _with_length(x: Tensor, length: float = 1.0) -> Tensor:
    size = x.shape[-1]
    normed: Tensor = torch_npu.npu_rms_norm(x, _filled(size, length * size**-0.5, x.device), _EPSILON / size)[
        0
    ]
    return normed


def _chain_lengths(run: Run) -> Tensor:
    """Returns each chain's length at its first row, and 0 at the others, which the op then skips."""
    if run.chain > 1 and "chain lengths" not in run.memo:
        run.memo["chain lengths"] = (run.firsts == run.order[:, None]).sum(1, dtype=torch.int32)
    lengths: Tensor = run.memo.get("chain lengths", run.device_lengths)
    return lengths


class NpuGatedDelta(GatedDelta):
    def __init__(self, spec: GatedDeltaSpec, limits: Limits) -> None:
        super().__init__(spec, limits)
        self._unfit = {"decode": _unfit_for_decode(spec), "prefill": _unfit_for_prompts(spec)}

    @classmethod
    def unsupported(cls, spec: GatedDeltaSpec) -> str | None:
        least = limits().min_norm_bytes
        return unsupported(
            spec, "npu_rms_norm", (spec.key_dim * 4 >= least, f"rows of {least} bytes or more")
        )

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
        if not batch:
            return value.new_empty(value.shape)
        spec, results = self.spec, []

        def terms_of(q: Tensor, k: Tensor, v: Tensor, dt: Tensor, beta: Tensor) -> Terms:
            decay = self.log_decay(dt, a_log, dt_bias).view(len(v), spec.value_heads, -1)
            q, k = _with_length(q.float(), spec.key_dim**-0.5), _with_length(k.float())
            return Terms(q, k, v.float(), decay, self._share(beta.float())[..., None])

        for run in runs_of(batch, spec.chain):
            q, k, v, own_dt, own_beta = inputs = [x[run.tokens] for x in (query, key, value, dt, beta)]
            step = "decode" if run.is_decode else "prefill"
            if reason := self._unfit[step]:
                fallbacks.record(self.name, reason, logging.INFO, f"{self.name} uses torch's ops in {step}")
                results.append(advance(state, run, inputs, terms_of, spec.key_heads, spec.decay_by_channel))
                continue
            decay, share = self.log_decay(own_dt, a_log, dt_bias), self._share(own_beta).to(spec.dtype)
            fused = self._decode if run.is_decode else self._prefill
            results.append(fused(_with_length(q), _with_length(k), v.contiguous(), decay, share, state, run))
        return joined(results)

    def _share(self, logits: Tensor) -> Tensor:
        return logits.sigmoid() if self.spec.beta_scale == 1 else logits.sigmoid() * self.spec.beta_scale

    def _decode(
        self, query: Tensor, key: Tensor, value: Tensor, decay: Tensor, beta: Tensor, state: Tensor, run: Run
    ) -> Tensor:
        # The op starts a sequence from a slot that it also writes, and never from zeros, so it gets a copy.
        states, by_channel = run.load(state), self.spec.decay_by_channel
        output: Tensor = torch_npu.npu_recurrent_gated_delta_rule(
            query,
            key,
            value,
            states,
            beta=beta,
            scale=self.spec.key_dim**-0.5,
            actual_seq_lengths=_chain_lengths(run),
            ssm_state_indices=run.order,
            g=None if by_channel else decay,
            gk=decay if by_channel else None,
        )
        run.store(state, states)
        return output

    def _prefill(
        self, query: Tensor, key: Tensor, value: Tensor, decay: Tensor, beta: Tensor, state: Tensor, run: Run
    ) -> Tensor:
        results: tuple[Tensor, Tensor] = torch_npu.npu_chunk_gated_delta_rule(
            query,
            key,
            value,
            beta=beta,
            initial_state=run.load(state).to(self.spec.dtype),
            actual_seq_lengths=run.device_lengths,
            scale=self.spec.key_dim**-0.5,
            g=decay,
        )
        run.store(state, results[1])
        return results[0]
