"""What the stand-ins demand of their arguments."""

import torch

HALF = (torch.float16, torch.bfloat16)
FLOATS = (*HALF, torch.float32)


def expect(tensor, shape, dtypes, layout="contiguous"):
    """Checks a tensor. None in `shape` is any size. The layout "rows" needs only a dense last axis."""
    assert isinstance(tensor, torch.Tensor), f"expected a tensor, got {tensor!r}"
    fits = tensor.dim() == len(shape) and all(
        wanted in (None, size) for wanted, size in zip(shape, tensor.shape, strict=True)
    )
    assert fits, f"expected the shape {list(shape)}, got {list(tensor.shape)}"
    allowed = dtypes if isinstance(dtypes, tuple) else (dtypes,)
    assert tensor.dtype in allowed, f"expected {allowed}, got {tensor.dtype}"
    dense = (
        tensor.is_contiguous() if layout == "contiguous" else tensor.stride(-1) == 1 or tensor.shape[-1] == 1
    )
    assert dense, f"expected the layout {layout!r}, got the strides {tensor.stride()}"
    return tensor.shape


def within(indices, limit):
    assert indices.min() >= 0 and indices.max() < limit, f"an index is outside 0 to {limit - 1}"
    return indices.long()


def lengths_of(starts, longest, total=None):
    """Returns the lengths that cumulative `starts` stand for."""
    expect(starts, [None], torch.int32)
    lengths = starts.diff().tolist()
    assert starts[0] == 0 and min(lengths) > 0, f"not cumulative from zero: {starts.tolist()}"
    assert total in (None, sum(lengths)), f"the lengths cover {sum(lengths)} of {total} tokens"
    assert max(lengths) <= longest, f"{max(lengths)} tokens, but at most {longest} were announced"
    return lengths


def unused(**arguments):
    given = [name for name, value in arguments.items() if value is not None]
    assert not given, f"the stand-in has no model of {given}"
