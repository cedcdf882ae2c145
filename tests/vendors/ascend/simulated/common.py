import pytest
import torch
import torch_npu

from dlpatch.kernels import fallbacks
from dlpatch.kernels.dispatch import Dispatcher
from dlpatch.vendors.ascend import vendor

CHIP = vendor.facts()["chip"]
only_310p = pytest.mark.skipif(CHIP != "310P", reason="a limit of 310P")
not_310p = pytest.mark.skipif(CHIP == "310P", reason="310P lacks the op")
with_graphs = pytest.mark.skipif(
    not vendor.limits().captures_graphs, reason="the chip or release has no graphs"
)

SYNCS = {
    "item": lambda x: x.sum().item(),
    "tolist": lambda x: x.tolist(),
    "a mask": lambda x: x[x > 0],
    "nonzero": lambda x: x.nonzero(),
    "a list of indices": lambda x: x[[0]],
    "a new tensor": lambda x: torch.tensor([1], device="npu"),
    "a copy from pageable memory": lambda x: torch.ones(2).to("npu", non_blocking=True),
    "the stream": lambda x: torch.npu.current_stream().synchronize(),
}


def build(contract, spec):
    with fallbacks.diverted():
        return Dispatcher("ascend", vendor.kernels(), vendor.limits()).build(contract, spec)


def half(*shape, device="npu"):
    return torch.randn(shape).half().to(device)


def paged_attention(query_lens, kv_lens, *, head_size=128, block_size=128, dtype=torch.float16, **changes):
    """A call of the fused op that is valid unless changed, with a block for each sequence."""
    cache = half(len(kv_lens), block_size, 2 * head_size).to(dtype)
    arguments = {
        "input_layout": "TND",
        "num_heads": 4,
        "num_key_value_heads": 2,
        "actual_seq_lengths": torch.tensor(query_lens).cumsum(0).tolist(),
        "actual_seq_lengths_kv": kv_lens,
        "block_table": torch.arange(len(kv_lens), dtype=torch.int32, device="npu")[:, None],
        "block_size": block_size,
        "sparse_mode": 3,
        "atten_mask": torch.ones(2048, 2048, dtype=torch.bool, device="npu").triu_(1),
    }
    query = half(sum(query_lens), 4, head_size).to(dtype)
    return torch_npu.npu_fused_infer_attention_score(query, cache, cache, **arguments | changes)[0]
