"""How the masks and offsets of a tower become the runs of `vision_attention`."""

import pytest

pytestmark = pytest.mark.on_host


def compare_with_sglang(scheduler, rows, width, offsets, mask):
    """Returns the worst difference from SGLang's own attention on real tokens, and whether the op ran."""
    import torch
    from sglang.srt.layers.attention.vision import VisionSdpaAttention

    from dlpatch.engines.sglang.layers.towers.attention import TOWER_BINDINGS, runs_of_mask
    from dlpatch.engines.shared import active
    from dlpatch.engines.shared.layers.binder import bind_model, recording_arguments

    with recording_arguments(TOWER_BINDINGS):
        own, bound = (VisionSdpaAttention(72, 4, 4, flatten_batch=rows == 1) for _ in range(2))
    bind_model(bound, TOWER_BINDINGS, active.context(), torch.float32)
    q, k, v = torch.randn(3, rows * width, 4, 72)
    is_real = torch.ones(rows, width, dtype=torch.bool)
    if offsets:
        offsets = torch.tensor(offsets)
        is_real = torch.arange(width) < (offsets[-1:] if rows == 1 else offsets.diff())[:, None]
    if mask:
        mask = torch.tensor(mask, dtype=torch.bool)[None, None]
        is_real = mask.any(-1)
    expected, found = (each.forward(q, k, v, rows, offsets, mask) for each in (own, bound))
    has_runs = mask is None or runs_of_mask(mask, rows, width) is not None
    return float((expected - found)[is_real.flatten()].abs().max()), has_runs


@pytest.mark.parametrize(
    ("rows", "width", "offsets", "mask", "has_runs"),
    [
        (3, 5, None, None, True),
        (1, 9, [0, 4, 4, 7], None, True),
        (3, 5, [0, 5, 7, 10], None, True),
        (1, 4, None, [[1, 1, 0, 0], [1, 1, 0, 0], [0, 0, 1, 0], [0, 0, 0, 0]], True),
        (1, 3, None, [[1, 0, 1], [0, 1, 0], [1, 0, 1]], False),
        (1, 3, None, [[1, 0, 0], [1, 1, 0], [1, 1, 1]], False),
    ],
    ids=["rows", "packed", "padded rows", "blocks", "scattered", "causal"],
)
def test_a_bound_layer_attends_as_sglangs_own(bench, rows, width, offsets, mask, has_runs):
    assert bench(compare_with_sglang, rows, width, offsets, mask) == (pytest.approx(0, abs=1e-5), has_runs)
