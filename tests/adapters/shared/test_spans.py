"""Attention over images, on the reference ops, against a mask that is written out."""

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from dlpatch.engines.shared.layers.attention import CachedAttention, allocate
from dlpatch.engines.shared.layers.spans import ImageAttention, image_runs
from dlpatch.errors import DlpatchError
from dlpatch.kernels import contracts
from tests.adapters.shared.test_attention import context  # noqa: F401

LENGTH, BLOCK_SIZE, SCALE = 24, 4, 0.3
IMAGES = [[(2, 9), (9, 12), (15, 24)], [(5, 20)]]
TABLE = torch.arange(12, dtype=torch.int32).flip(0).view(2, 6)


def expected(query, key, value, images, window):
    at = torch.arange(LENGTH)
    seen = at[None] <= at[:, None]
    for start, stop in images:
        seen[start:stop, start:stop] = True
    seen &= at[None] > at[:, None] - (window or LENGTH)
    heads = (x.transpose(0, 1) for x in (query, key, value))
    return scaled_dot_product_attention(*heads, seen, scale=SCALE, enable_gqa=True).transpose(0, 1)


@pytest.mark.parametrize("window", [None, 5])
def test_an_image_sees_itself_also_after_a_prefix_that_ends_inside_it(context, window):  # noqa: F811
    spec = contracts.AttentionSpec(
        dtype=torch.float32, heads=4, kv_heads=2, head_dim=8, scale=SCALE, sliding_window=window
    )
    causal, within_images = CachedAttention(context, spec), ImageAttention(context, spec)
    caches = allocate(causal.rows, TABLE.numel(), BLOCK_SIZE, context)
    query, key, value = (torch.randn(2, LENGTH, heads, 8) for heads in (4, 2, 2))
    right = [expected(query[row], key[row], value[row], IMAGES[row], window) for row in range(2)]
    slots = (TABLE[:, :, None] * BLOCK_SIZE + torch.arange(BLOCK_SIZE)).flatten(1).int()

    for cached in ([0, 0], [8, 12], [23, 4]):
        *inputs, new_slots, wanted = (
            torch.cat([x[row][start:] for row, start in enumerate(cached)])
            for x in (query, key, value, slots, right)
        )
        batch = contracts.Batch([LENGTH - start for start in cached], [LENGTH] * 2, TABLE, new_slots)
        runs = image_runs(batch.query_lens, batch.kv_lens, IMAGES)
        output = within_images(causal(*inputs, *caches, batch), inputs[0], *caches, batch, runs)
        torch.testing.assert_close(output, wanted)


def test_a_decode_step_has_no_runs():
    assert image_runs([1, 1], [24, 30], IMAGES) == ()


def test_a_chunk_that_ends_inside_an_image_is_an_error():
    with pytest.raises(DlpatchError, match="cut a prompt at token 7"):
        image_runs([7], [7], IMAGES[:1])
