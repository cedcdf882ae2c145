"""The cached attention layers on the reference ops: a prefill and then a decode, against plain attention."""

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from dlpatch.engines.shared.context import Context
from dlpatch.engines.shared.layers.attention import CachedAttention, CachedLatentAttention
from dlpatch.kernels import contracts, fallbacks
from dlpatch.vendors.device import Device
from dlpatch.vendors.interface import Vendor

TOKENS, HEADS, BLOCK_SIZE, SCALE = 6, 4, 4, 0.3
BLOCK_TABLE = torch.tensor([[2, 0]], dtype=torch.int32)
SLOTS = torch.tensor([8, 9, 10, 11, 0, 1], dtype=torch.int32)


class WithoutKernels(Vendor):
    name = "plain"
    device_type = "cpu"
    device_type = "cpu"

    def detect(self):
        return False

    def device(self):
        return Device("cpu")


@pytest.fixture
def context():
    torch.manual_seed(0)
    with fallbacks.diverted():
        yield Context(WithoutKernels())


def in_two_steps(attend):
    """Calls `attend(tokens, batch)` for all tokens but the last, and then for the last."""
    outputs = []
    for start, stop in ((0, TOKENS - 1), (TOKENS - 1, TOKENS)):
        batch = contracts.Batch([stop - start], [stop], BLOCK_TABLE, SLOTS[start:stop])
        outputs.append(attend(slice(start, stop), batch))
    return torch.cat(outputs)


def causal_attention(query, key, value):
    key, value = (x.repeat_interleave(HEADS // x.shape[1], 1) for x in (key, value))
    by_head = (x.transpose(0, 1) for x in (query, key, value))
    return scaled_dot_product_attention(*by_head, is_causal=True, scale=SCALE).transpose(0, 1)


def test_a_decode_attends_over_what_the_prefill_wrote(context):
    spec = contracts.AttentionSpec(dtype=torch.float32, heads=HEADS, kv_heads=2, head_dim=8, scale=SCALE)
    layer, caches = CachedAttention(context, spec), torch.zeros(2, 3, BLOCK_SIZE, 2, 8)
    inputs = [torch.randn(TOKENS, heads, 8) for heads in (HEADS, 2, 2)]
    output = in_two_steps(lambda tokens, batch: layer(*(x[tokens] for x in inputs), *caches, batch))
    torch.testing.assert_close(output, causal_attention(*inputs))


def test_latent_attention_runs_in_memory_laid_out_for_whole_keys(context):
    spec = contracts.LatentAttentionSpec(
        dtype=torch.float32, heads=HEADS, latent_dim=8, rope_dim=4, scale=SCALE
    )
    layer, memory = CachedLatentAttention(context, spec), torch.zeros(3, BLOCK_SIZE, 1, 12)
    caches = layer.split_cache(memory, BLOCK_SIZE)
    query, key = torch.randn(TOKENS, HEADS, 12), torch.randn(TOKENS, 1, 12)
    output = in_two_steps(lambda tokens, batch: layer.joined(query[tokens], key[tokens], caches, batch))
    torch.testing.assert_close(output, causal_attention(query, key, key[..., :8]))
    assert memory.count_nonzero() == key.numel()
