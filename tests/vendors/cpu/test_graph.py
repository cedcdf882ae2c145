"""Graph mode: a replay must give what the step would give now, or the capture must be refused."""

import gc

import pytest
import torch
from torch import distributed
from torch.nn import functional

from dlpatch.errors import KernelError
from dlpatch.kernels import contracts as ops
from dlpatch.kernels.conformance.checker import Checker
from dlpatch.kernels.conformance.graphs import check_graphs
from dlpatch.kernels.dispatch import Dispatcher
from dlpatch.kernels.graph import CannotCapture
from dlpatch.kernels.limits import Limits
from dlpatch.vendors.cpu import launch
from dlpatch.vendors.cpu.graph import CpuGraph
from dlpatch.vendors.cpu.kernels import KERNELS, dense, moe
from tests.kernels import counting

linear = dense.Linear(ops.LinearSpec(dtype=torch.float32, in_features=20, out_features=20), Limits())
TABLE = torch.randn(20, 20, generator=torch.Generator().manual_seed(0)) / 4


@pytest.fixture(params=[torch.inference_mode, torch.no_grad], autouse=True)
def grad_mode(request):
    with request.param():
        yield


def fill_slices(x, ids):
    result = torch.empty_like(x)
    result[:, :5], result[:, 5:] = x[:, 15:], x[0, :15]
    return result


def add_to_constant(x, ids):
    return torch.tensor([1.0] * 20).add_(x[0])


def into_out(x, ids):
    result = x.new_empty(2, 3, 3)
    halves = x.view(3, 2, 10).transpose(0, 1)
    torch.bmm(halves, halves.transpose(1, 2), out=result)
    return result


def reshape_in_place(x, ids):
    result = x.sum(-1)
    result.unsqueeze_(1)
    return result * x


def experts(x, ids):
    routing = ops.RoutingSpec(dtype=x.dtype, experts=4, top_k=2)
    spec = ops.ExpertsSpec(dtype=x.dtype, experts=4, hidden_size=20, intermediate_size=2)
    chosen = moe.MoeRouting(routing, Limits())(x[:, :4])
    return moe.Experts(spec, Limits())(x, *chosen, TABLE[:16].view(4, 4, 20), TABLE[:8].view(4, 20, 2))


ORDERS = TABLE.argsort(-1)
INT_ORDER = ORDERS[1].int()


def reordered_experts(x, ids):
    chosen = torch.cat((ids[:, None], ids[:, None]), 1)
    rows = x[:, None].expand(-1, 2, -1).gather(-1, ORDERS[chosen])
    return (rows * torch.ones_like(rows).mul_(2)).sum(1)


def gates(x, ids):
    gated = x * x[:, :1].sigmoid() - functional.silu(x).div_(2) / (functional.softplus(x) + 1)
    return torch.stack((gated, -x.exp(), x.relu().square(), x.clone().tanh_(), functional.gelu(x)), 1)


def layer_norms(x, ids):
    plain = functional.layer_norm(x.view(3, 2, 10)[..., :7], (7,))
    _, mean, inverse = torch.native_layer_norm(x, (20,), None, None, 0.1)
    return torch.cat(
        (functional.layer_norm(x, (20,), TABLE[0], TABLE[1]), plain.flatten(1), mean, inverse), 1
    )


NATIVE_STEPS = {
    "gates": gates,
    "layer norms": layer_norms,
    "filled": lambda x, ids: torch.zeros_like(x).add_(x) + x.new_empty(20).fill_(3).mul_(x[0]),
    "reordered inputs": lambda x, ids: x.index_select(-1, ORDERS[0]) + x.half().index_select(1, INT_ORDER),
    "reordered experts": reordered_experts,
    "embedding": lambda x, ids: linear(functional.embedding(ids, TABLE), TABLE) + x,
    "index": lambda x, ids: TABLE[ids] * TABLE.index_select(0, ids.new_tensor([1, 2, 3])),
    "cat": lambda x, ids: torch.cat((x[:, 3:], x.half(), x[:, :0]), -1),
    "casts": lambda x, ids: x.bfloat16().float().view(3, 4, 5).transpose(0, 1).reshape(4, 15),
    "broadcast": lambda x, ids: (x * x[:, :1] * 2.5 + x[0]).mul_(x).add_(1),
    "slices": fill_slices,
    "constant": add_to_constant,
    "experts": experts,
}
MIXED_STEPS = {
    "angles": lambda x, ids: linear((ids[:, None].float() * x).cos(), TABLE).sin(),
    "two results": lambda x, ids: torch.add(*x.topk(2)),
    "zeros": lambda x, ids: torch.zeros(3, 20).index_add_(0, ids % 3, x),
    "negative index": lambda x, ids: TABLE[-1 - ids],
    "transposed": lambda x, ids: torch.add(x.T.contiguous(), x.T, alpha=2) + x.T,
    "other axes": lambda x, ids: (
        x.gather(0, ORDERS[:3] % 3) + x.view(3, 4, 5).sum(2).index_select(1, ORDERS[0] % 4)
    ),
    "other settings": lambda x, ids: (
        functional.layer_norm(functional.softplus(x, 2) ** 3, (3, 20)) + ids[:, None] / 2
    ),
    "out": into_out,
    "reshape in place": reshape_in_place,
}


@pytest.mark.parametrize("name", [*NATIVE_STEPS, *MIXED_STEPS])
def test_a_replay_follows_its_inputs(name):
    step, graph = (NATIVE_STEPS | MIXED_STEPS)[name], CpuGraph()
    x, ids = torch.randn(3, 20), torch.tensor([0, 1, 2])
    output = graph.capture(lambda: step(x, ids), None)
    assert bool(graph.torch_calls) == (name in MIXED_STEPS), graph.torch_calls
    for threads in (1, 3):
        torch.set_num_threads(threads)
        x.normal_(), ids.random_(20)
        graph.replay(None)
        torch.testing.assert_close(output, step(x, ids))


def test_layers_share_memory_and_replay_in_one_call(monkeypatch):
    x, addresses, calls, replay = torch.randn(3, 20), set(), [], launch.replay
    monkeypatch.setattr(launch, "replay", lambda *launches: calls.append(replay(*launches)))

    def step():
        hidden = x
        for _ in range(30):
            hidden = linear(hidden, TABLE) * 0.1 + x
            addresses.add(hidden.data_ptr())
        return hidden

    graph = CpuGraph()
    output = graph.capture(step, None)
    assert len(addresses) <= 3
    x.normal_()
    graph.replay(None)
    assert len(calls) == 1
    torch.testing.assert_close(output, step())


def test_a_graph_sees_updated_weights_and_keeps_dropped_ones():
    x, weights, graph = torch.randn(3, 20), [torch.zeros(40000, 20)], CpuGraph()
    output = graph.capture(lambda: linear(x, weights[0]), None)
    weights.pop().fill_(1)
    gc.collect()
    graph.replay(None)
    del graph
    gc.collect()
    torch.testing.assert_close(output, x.sum(-1, keepdim=True).expand(3, 40000))


def test_a_bad_index_in_a_replay_raises():
    ids, graph = torch.tensor([1]), CpuGraph()
    output = graph.capture(lambda: functional.embedding(ids, TABLE), None)
    ids.fill_(20)
    with pytest.raises(KernelError, match="index 20"):
        graph.replay(None)
    ids.fill_(19)
    graph.replay(None)
    assert torch.equal(output[0], TABLE[19])


def test_a_bad_column_in_a_replay_raises():
    order, graph = torch.tensor([1]), CpuGraph()
    graph.capture(lambda: TABLE.index_select(-1, order), None)
    order.fill_(20)
    with pytest.raises(KernelError, match="index 20 is outside the row of 20"):
        graph.replay(None)


@torch.library.custom_op("dlpatch_test::opaque", mutates_args=())
def opaque(x: torch.Tensor) -> torch.Tensor:
    return x + 1


def grow(x):
    return (x + 1).resize_(50).fill_(1)


@pytest.mark.parametrize(
    ("step", "cause"),
    [
        (lambda x: x * x.sum().item(), "_local_scalar_dense"),
        (lambda x: x * x.tolist()[0], "tolist"),
        (lambda x: x[x > 0], "index"),
        (lambda x: x.nonzero(), "nonzero"),
        (lambda x: x if x.any() else -x, "_local_scalar_dense"),
        (opaque, "dlpatch_test::opaque"),
        (grow, "resize_"),
    ],
)
def test_what_a_replay_would_get_wrong_is_refused_by_name(step, cause):
    x = torch.randn(5)
    with pytest.raises(CannotCapture, match=cause):
        CpuGraph().capture(lambda: step(x), None)
    assert launch.recorder.get() is None


def test_each_step_takes_effect_once():
    counting.assert_each_step_counts_once(CpuGraph)


@pytest.mark.parametrize(
    "interrupt", [counting.refuse, counting.read_on_the_host, torch.Tensor.numpy, opaque, grow]
)
def test_each_step_takes_effect_once_when_capture_is_refused_half_way(interrupt):
    counting.assert_each_step_counts_once_when_refused(CpuGraph, interrupt)


def test_a_collective_is_refused_and_its_step_is_finished(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)

    def reduce(state):
        total, gathered = state * 2, state.new_empty(1)
        distributed.all_reduce(total)
        distributed.all_gather([gathered], total)
        state.copy_(gathered / 2)

    try:
        counting.assert_each_step_counts_once_when_refused(CpuGraph, reduce)
    finally:
        distributed.destroy_process_group()


def test_attention_follows_lengths_and_blocks(isas, choose_isa):
    checker = Checker(Dispatcher("cpu", KERNELS, Limits()), torch.device("cpu"), lambda: None)
    torch.set_num_threads(3)
    for isa in isas:
        choose_isa(isa)
        result = check_graphs(checker, CpuGraph, torch.bfloat16)
        assert (result.failures, result.fallbacks) == ([], [])
