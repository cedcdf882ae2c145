"""One layer of a model on the Ascend kernels."""

import torch

from dlpatch.engines.shared import active
from dlpatch.kernels import contracts as ops
from dlpatch.kernels.decode_graphs import DecodeGraphs

from .common import half


class Decoder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        dtype = torch.float16
        self.norm = active.context().build(ops.RmsNorm, ops.NormSpec(dtype=dtype, size=128, eps=1e-6))
        self.rotate = active.context().build(
            ops.Rotary, ops.RotarySpec(dtype=dtype, head_dim=128, rotary_dim=128)
        )
        self.write = active.context().build(
            ops.CacheWrite, ops.CacheSpec(dtype=dtype, kv_heads=2, head_dim=128)
        )
        spec = ops.AttentionSpec(dtype=dtype, heads=2, kv_heads=2, head_dim=128, scale=0.02)
        self.attend = active.context().build(ops.PagedAttention, spec)
        self.caches = half(2, 128, 2, 128), half(2, 128, 2, 128)
        self.gamma, self.angles, self.token = half(128), half(1, 64), half(1, 6, 128)

    def forward(self, batch, x):
        query, key, value = self.norm(x, self.gamma).chunk(3, 1)
        angles = self.angles.expand(len(x), -1)
        query, key = self.rotate(query, key, angles.cos(), angles.sin())
        self.write(key, value, *self.caches, batch)
        return self.attend(query, key, value, *self.caches, batch)

    def step(self, length):
        table, slots = (torch.tensor(x, dtype=torch.int32).npu() for x in ([[1]], [127 + length]))
        return ops.Batch([1], [length], table, slots), self.token

    def graphs(self, device):
        return DecodeGraphs(self, device.new_graph, max_batch=1, max_blocks=1, block_size=128, spare_block=0)
