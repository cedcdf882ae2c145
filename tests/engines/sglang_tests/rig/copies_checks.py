"""The checks of patches/copies.py, in the form of `patch_checks`."""

import torch

from tests.engines.sglang_tests.rig.patch_checks import fails_with


@fails_with("the heads were copied")
def heads_as_view(scheduler):
    from sglang.srt.models.qwen3_moe import apply_qk_norm

    norm = scheduler.tp_worker.model_runner.model.model.norm
    size, addresses = len(norm.weight), []
    query, key, _ = torch.randn(3, 4 * size).split([2 * size, size, size], -1)
    expected = [norm(x.reshape(-1, size)).view(x.shape) for x in (query, key)]
    with norm.register_forward_pre_hook(lambda _, inputs: addresses.append(inputs[0].data_ptr())):
        results = apply_qk_norm(query, key, norm, norm, size, allow_inplace=False)
    torch.testing.assert_close(list(results), expected)
    assert addresses == [query.data_ptr(), key.data_ptr()], "the heads were copied"
