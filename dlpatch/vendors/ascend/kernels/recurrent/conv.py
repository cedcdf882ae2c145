"""The short convolution. CANN has no op for it on these chips, so it takes as few of torch's as it can."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional

from dlpatch.kernels.contracts import Batch, CausalConv1d, ConvSpec
from dlpatch.kernels.transfer import upload
from dlpatch.vendors.ascend.kernels.attention_steps import joined
from dlpatch.vendors.ascend.kernels.recurrent.runs import Run, runs_of
from dlpatch.vendors.ascend.kernels.support import unsupported

__all__ = ["NpuCausalConv1d"]

_TOKENS_AT_ONCE = 512


def _taps(run: Run, width: int) -> tuple[Tensor, Tensor]:
    """Returns the inputs that each token sees, and those that each row leaves.

    Both are indices into all the rows' past inputs, followed by the run's tokens.
    """
    if (name := ("taps", width)) not in run.memo:
        (owners, depths), kept = run.histories(), width - 1
        back = torch.arange(kept, -1, -1, dtype=torch.int32, device=run.device)
        first = len(run) * kept
        own = torch.arange(first, first + len(owners), dtype=torch.int32, device=run.device)
        past = (owners + 1) * kept + depths
        taps = torch.where(back <= depths[:, None], own[:, None], past[:, None]) - back
        lasts = taps
        if not run.is_decode:
            ends = torch.tensor(run.lengths, device="cpu").cumsum(0)
            lasts = taps.index_select(0, upload(ends - 1, run.device, torch.int32))
        run.memo[name] = taps, lasts[:, 1:].flatten()
    found: tuple[Tensor, Tensor] = run.memo[name]
    return found


class NpuCausalConv1d(CausalConv1d):
    @classmethod
    def unsupported(cls, spec: ConvSpec) -> str | None:
        return unsupported(spec, "npu_scatter_nd_update_")

    def __call__(self, x: Tensor, weight: Tensor, bias: Tensor | None, state: Tensor, batch: Batch) -> Tensor:
        if not batch:
            return x.new_empty(x.shape)
        width, by_tap, results = self.spec.width, weight.T.float(), []

        def convolve(seen: Tensor) -> Tensor:
            total = (seen * by_tap).sum(1)
            total = total if bias is None else total + bias
            return (functional.silu(total) if self.spec.silu else total).to(x.dtype)

        for run in runs_of(batch, self.spec.chain):
            past, new = run.load(state), x[run.tokens]
            if run.is_decode and run.chain == 1:
                seen = torch.cat((past, new[:, None]), 1)
                results.append(convolve(seen))
                run.store(state, seen[:, 1:])
                continue
            inputs, (taps, lasts) = torch.cat((past.flatten(0, 1), new)), _taps(run, width)
            for part in taps.split(_TOKENS_AT_ONCE):
                results.append(convolve(inputs.index_select(0, part.flatten()).view(*part.shape, -1)))
            run.store(state, inputs.index_select(0, lasts).view(past.shape))
        return joined(results)
