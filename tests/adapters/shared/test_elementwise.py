"""Norms, activations and rotary embeddings give torch's results in the form in which engines call them."""

import torch
from torch.nn import functional

from dlpatch.engines.shared.layers.elementwise import GatedActivation, Norm, rotate, step_angles
from dlpatch.kernels import contracts
from tests.support.contexts import cpu_context


def test_a_norm_adds_the_residual_only_if_it_gets_one():
    norm = Norm(cpu_context(), contracts.NormSpec(dtype=torch.float32, size=8, eps=1e-6))
    x, residual, weight = torch.randn(3, 8), torch.randn(3, 8), torch.randn(8)
    total = x + residual
    torch.testing.assert_close(norm(x, weight), functional.rms_norm(x, [8], weight, 1e-6))
    torch.testing.assert_close(
        norm(x, weight, residual), (functional.rms_norm(total, [8], weight, 1e-6), total)
    )


def test_one_activation_serves_inputs_of_several_widths():
    activation = GatedActivation(cpu_context(), "silu")
    for width in (8, 32, 8):
        x = torch.randn(3, 2 * width)
        torch.testing.assert_close(activation(x), functional.silu(x[:, :width]) * x[:, width:])


def test_angles_are_looked_up_once_for_the_same_positions():
    embedding, memo, positions = torch.nn.Module(), {}, torch.tensor([2, 0])
    embedding.cos_sin_cache = torch.arange(12.0).view(3, 4)
    cos, sin = step_angles(embedding, positions, memo)
    assert (cos.tolist(), sin.tolist()) == ([[8, 9], [0, 1]], [[10, 11], [2, 3]])
    assert step_angles(embedding, positions, memo)[0] is cos
    assert step_angles(embedding, torch.tensor([1]), memo)[0].tolist() == [[4, 5]]


def test_a_rotation_keeps_the_shapes_of_flat_heads():
    spec = contracts.RotarySpec(dtype=torch.float32, head_dim=2, rotary_dim=2, interleaved=False)
    kernel = cpu_context().build(contracts.Rotary, spec)
    query, key = torch.tensor([[1.0, 2.0, 3.0, 4.0]]), torch.tensor([[5.0, 6.0]])
    # A quarter turn takes (a, b) to (-b, a).
    query, key = rotate(kernel, query, key, torch.zeros(1, 1), torch.ones(1, 1))
    assert (query.tolist(), key.tolist()) == ([[-2, 1, -4, 3]], [[-6, 5]])
