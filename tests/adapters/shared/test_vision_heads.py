"""Padding vision heads must not change what the attention layer computes."""

import torch
from torch.nn.functional import linear, scaled_dot_product_attention

from dlpatch.engines.shared.layers.vision_heads import pad_angles, pad_heads

TOKENS, HEADS, HEAD_SIZE, PADDED_SIZE = 5, 2, 6, 16
WIDTH = HEADS * HEAD_SIZE


def attention_layer(x, qkv_weight, qkv_bias, output_weight, cos, sin):
    def rotate(heads):
        first, second = heads.chunk(2, -1)
        return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)

    query, key, value = linear(x, qkv_weight, qkv_bias).view(TOKENS, 3, HEADS, -1).permute(1, 2, 0, 3)
    output = scaled_dot_product_attention(rotate(query), rotate(key), value, scale=HEAD_SIZE**-0.5)
    return linear(output.transpose(0, 1).flatten(1), output_weight)


def test_padded_heads_give_the_same_output():
    torch.manual_seed(0)
    x, angles = torch.randn(TOKENS, WIDTH), torch.randn(TOKENS, HEAD_SIZE // 2)
    weights = [torch.randn(3 * WIDTH, WIDTH), torch.randn(3 * WIDTH), torch.randn(WIDTH, WIDTH)]
    padded = [pad_heads(w, axis, HEAD_SIZE, PADDED_SIZE) for w, axis in zip(weights, (0, 0, 1), strict=True)]
    assert padded[2].shape == (WIDTH, HEADS * PADDED_SIZE)
    torch.testing.assert_close(
        attention_layer(x, *padded, *(pad_angles(a, PADDED_SIZE) for a in (angles.cos(), angles.sin()))),
        attention_layer(x, *weights, angles.cos(), angles.sin()),
        atol=1e-4,
        rtol=1e-4,
    )
