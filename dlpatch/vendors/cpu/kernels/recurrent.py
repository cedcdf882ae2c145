"""The ops of layers with a recurrent state. One kernel serves prefill, decode and chains of drafts."""

from __future__ import annotations

import math
from functools import cached_property

from torch import Tensor

from dlpatch.kernels import contracts
from dlpatch.vendors.cpu.kernels.shapes import as_head_rows
from dlpatch.vendors.cpu.launch import Kernel

__all__ = ["KERNELS"]


def _slots(batch: contracts.Batch) -> dict[str, Tensor | None]:
    return {
        "query_starts": batch.device_query_starts,
        "kv_lens": batch.device_kv_lens,
        "state_reads": batch.state_reads,
        "state_writes": batch.state_writes,
    }


class CausalConv1d(contracts.CausalConv1d):
    @cached_property
    def _kernel(self) -> Kernel:
        return Kernel(self.name, silu=self.spec.silu)

    def __call__(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, state: Tensor, batch: contracts.Batch
    ) -> Tensor:
        output = x.new_empty(x.shape)
        self._kernel.run(
            x=x, output=output, weight=weight.contiguous(), bias=bias, state=state, **_slots(batch)
        )
        return output


class GatedDelta(contracts.GatedDelta):
    @cached_property
    def _kernel(self) -> Kernel:
        return Kernel(self.name, decay_floor=self.spec.decay_floor or 0, beta_scale=self.spec.beta_scale)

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
        batch: contracts.Batch,
    ) -> Tensor:
        if not self.spec.decay_by_channel:
            dt, dt_bias = dt.unsqueeze(-1), dt_bias.unsqueeze(-1)
        output = value.new_empty(value.shape)
        gates = {"dt": dt, "beta": beta, "a_log": a_log, "dt_bias": dt_bias}
        self._kernel.run(
            query=query, key=key, value=value, output=output, state=state, **gates, **_slots(batch)
        )
        return output


class SelectiveScan(contracts.SelectiveScan):
    @cached_property
    def _kernel(self) -> Kernel:
        least, most = self.spec.dt_limit or (0, math.inf)
        return Kernel(self.name, least_step=least, most_step=most)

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
        batch: contracts.Batch,
    ) -> Tensor:
        output = x.new_empty(x.shape)
        rates = (a if self.spec.decay_by_channel else a.unsqueeze(-1)).contiguous()
        inputs = {"x": x.flatten(1), "dt": dt, "b": b, "c": c, "a": rates, "d": d, "dt_bias": dt_bias}
        self._kernel.run(output=output.flatten(1), state=state, **inputs, **_slots(batch))
        return output


class GatedRmsNorm(contracts.GatedRmsNorm):
    @cached_property
    def _kernel(self) -> Kernel:
        spec = self.spec
        return Kernel(
            self.name,
            activation=spec.activation,
            groups=spec.groups,
            gate_first=spec.gate_first,
            eps=spec.eps,
        )

    def __call__(self, x: Tensor, gate: Tensor, weight: Tensor) -> Tensor:
        output = x.new_empty(x.shape)
        self._kernel.run(
            x=as_head_rows(x), output=as_head_rows(output), gate=as_head_rows(gate), weight=weight
        )
        return output


KERNELS = (CausalConv1d, GatedDelta, SelectiveScan, GatedRmsNorm)
