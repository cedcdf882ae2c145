"""torch's own ops give on the simulated device what they give on the host."""

import pytest
import torch
from torch.nn import functional

OPS = {
    "strided": lambda x: (x.T[1::2] * 2).half().T.contiguous(),
    "in place on a view": lambda x: x.index_put_((x.new_ones(1).long(),), x.new_ones(()))[:, 2:].mul_(3),
    "out that must grow": lambda x: torch.matmul(x, x.T, out=x.new_empty(0)),
    "several outs": lambda x: torch.sort(x, out=(x.new_empty(4, 8), x.new_empty(0).long()))[1],
    "several results": lambda x: x.topk(3).indices,
    "a list": lambda x: torch.stack(x.chunk(2)),
    "a mask": lambda x: x[x > 0],
    "a factory": lambda x: torch.arange(5, device=x.device),
    "a host scalar": lambda x: x * torch.tensor(2.0),
    "one hot": lambda x: functional.one_hot(x.argmax(-1), 8),
    "nothing": lambda x: x[:0].softmax(-1),
    "attention": lambda x: functional.scaled_dot_product_attention(*[x[None, None]] * 3, is_causal=True),
}


@pytest.mark.parametrize("name", OPS)
def test_an_op_equals_the_hosts(name):
    on_host = torch.randn(4, 8)
    on_device = on_host.npu()
    result = OPS[name](on_device)
    assert result.device == torch.device("npu:0")
    torch.testing.assert_close(result.cpu(), OPS[name](on_host))
    torch.testing.assert_close(on_device.cpu(), on_host)


def test_a_generator_repeats_with_its_seed_and_moves_on():
    def draws(seed):
        generator = torch.Generator("npu").manual_seed(seed)
        return [torch.empty(4, device="npu").exponential_(generator=generator).tolist() for _ in range(2)]

    assert draws(1) == draws(1) != draws(2)
    assert draws(1)[0] != draws(1)[1]
