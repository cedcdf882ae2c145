"""The variants of experts against a loop over each token's choices."""

import torch

from dlpatch.engines.shared.layers.experts import plain_experts, weighting_inputs
from dlpatch.kernels import contracts
from dlpatch.kernels.limits import Limits

EXPERTS, HIDDEN, INNER, TOKENS = 4, 6, 5, 7


def inputs(up_width):
    torch.manual_seed(0)
    weights, ids = torch.rand(TOKENS, EXPERTS).topk(2)
    up, down = torch.randn(EXPERTS, up_width, HIDDEN), torch.randn(EXPERTS, HIDDEN, INNER)
    return torch.randn(TOKENS, HIDDEN), weights, ids.int(), up, down


def by_token(x, weights, ids, term):
    return torch.stack([sum(map(term, [row] * 2, weights[i], ids[i])) for i, row in enumerate(x)])


def test_the_routing_weight_scales_the_input():
    x, weights, ids, up, down = arguments = inputs(2 * INNER)
    spec = contracts.ExpertsSpec(dtype=x.dtype, experts=EXPERTS, hidden_size=HIDDEN, intermediate_size=INNER)

    def term(row, weight, expert):
        gate, value = (up[expert] @ (weight * row)).chunk(2)
        return down[expert] @ (gate * gate.sigmoid() * value)

    output = weighting_inputs(contracts.Experts(spec, Limits()))(*arguments)
    torch.testing.assert_close(output, by_token(x, weights, ids, term))


def test_plain_experts_take_biases_and_any_activation_and_skip_other_ranks():
    x, weights, ids, up, down = inputs(INNER)
    up_bias, down_bias = torch.randn(EXPERTS, INNER), torch.randn(EXPERTS, HIDDEN)

    def term(row, weight, expert):
        inner = (up[expert] @ row + up_bias[expert]).relu()
        return (expert > 0) * weight * (down[expert] @ inner + down_bias[expert])

    experts = plain_experts(range(1, EXPERTS), torch.relu, up_bias[1:], down_bias[1:])
    torch.testing.assert_close(experts(x, weights, ids, up[1:], down[1:]), by_token(x, weights, ids, term))
