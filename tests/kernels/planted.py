"""Kernels with one fault each."""

import torch

from dlpatch.kernels import contracts as ops
from dlpatch.kernels.graph import Graph


class DropsBias(ops.Linear):
    def __call__(self, x, weight, bias=None):
        return super().__call__(x, weight)


class IgnoresStrides(ops.RmsNorm):
    def __call__(self, x, weight):
        return super().__call__(x.as_strided(x.shape, x.contiguous().stride()), weight)


class OverwritesInput(ops.GatedActivation):
    def __call__(self, x):
        result = super().__call__(x)
        x.zero_()
        return result


class ReturnsFloat32(ops.Experts):
    def __call__(self, *arguments):
        return super().__call__(*arguments).float()


class ScaleOffByTwoPercent(ops.PagedAttention):
    def __call__(self, query, *rest):
        return super().__call__(query * 1.02, *rest)


class WritesOneSlotLate(ops.CacheWrite):
    def __call__(self, key, value, key_cache, value_cache, batch):
        late = batch.replace(slots=batch.slots.roll(1))
        super().__call__(key, value, key_cache, value_cache, late)


class ChoosesWithoutBias(ops.MoeRouting):
    def __call__(self, logits, bias=None):
        return super().__call__(logits)


class ForgetsZeroPoints(ops.W4A16Linear):
    def prepare(self, weight, zeros, scales):
        return super().prepare(weight, torch.full_like(zeros, 8), scales)


class Crashes(ops.Rotary):
    def __call__(self, *arguments):
        raise RuntimeError("no such op")


class RerunGraph(Graph):
    """Keeps the contract of a graph by running the step again into the same tensor."""

    runs_while_capturing = True

    def capture(self, step, batch):
        self.step, self.output = step, step()
        return self.output

    def replay(self, batch):
        self.output.copy_(self.step())


class RunsUndeclaredGraph(RerunGraph):
    runs_while_capturing = False


class FrozenLengthsGraph(RerunGraph):
    def capture(self, step, batch):
        self.lengths = list(batch.kv_lens)
        return super().capture(step, batch)

    def replay(self, batch):
        batch.kv_lens = self.lengths
        batch.device_kv_lens.copy_(torch.tensor(self.lengths))
        super().replay(batch)
