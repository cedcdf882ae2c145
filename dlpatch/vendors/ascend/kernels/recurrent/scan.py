"""The selective scan, for which CANN has no op."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional

from dlpatch.kernels.contracts import Batch, ScanSpec, SelectiveScan
from dlpatch.vendors.ascend.kernels.attention_steps import joined
from dlpatch.vendors.ascend.kernels.recurrent.recurrence import Terms, advance
from dlpatch.vendors.ascend.kernels.recurrent.runs import runs_of
from dlpatch.vendors.ascend.kernels.support import unsupported

__all__ = ["NpuSelectiveScan"]


class NpuSelectiveScan(SelectiveScan):
    @classmethod
    def unsupported(cls, spec: ScanSpec) -> str | None:
        return unsupported(spec, "npu_scatter_nd_update_")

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
        if not batch:
            return x.new_empty(x.shape)
        spec, results = self.spec, []

        def terms_of(x: Tensor, dt: Tensor, b: Tensor, c: Tensor) -> Terms:
            step = functional.softplus(dt.float() + dt_bias)[..., None]
            step = step.clamp(*spec.dt_limit) if spec.dt_limit else step
            return Terms(c.float(), b.float(), step * x, step * a.view(spec.heads, -1))

        for run in runs_of(batch, spec.chain):
            inputs = [each[run.tokens] for each in (x, dt, b, c)]
            results.append(advance(state, run, inputs, terms_of, spec.groups, spec.decay_by_channel))
        return torch.addcmul(joined(results), d[:, None], x).to(x.dtype)
