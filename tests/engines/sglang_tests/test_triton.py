"""Every Triton kernel within the runner's reach is replaced, refused with its feature, or not chosen."""

from fnmatch import fnmatch

import pytest

from dlpatch.engines.sglang.support import SUPPORT
from tests.engines.sglang_tests.rig.patch_list import selected_patches
from tests.engines.sglang_tests.rig.triton_reach import reachable_kernels

pytestmark = pytest.mark.on_host

REPLACED = {
    "bitmask_ops.apply_token_bitmask_inplace_kernel": "mask_by_grammar",
    "murmur_hash.murmur_hash32_kernel": "draw_seeded",
    "softcap.softcap_inplace_logits_kernel": "soft_cap_logits",
}
# Only speculation launches these. A release without its stand-ins refuses it.
FOR_DRAFTS = (
    "allocation.assign_req_to_token_pool",
    "common.*get_last_loc*_kernel",
    "gather_spec_extras._gather_rows_kernel",
    "softcap_row_argmax.*",  # for the shards of logits that `blocks_in_torch` rules out
)
REFUSED = {
    # For the expanded forms of MLA, which only other attention backends choose, and context parallelism.
    "kv_indices.create_*_kv_indices*": "kernel_libraries",
}
# SGLang has plain torch beside these. It asks the platform which to take, or before 0.5.22 these patches.
WITHOUT_CAPABILITY = {
    "allocator.alloc_decode_kernel": "allocate_decode",
    "allocator.alloc_extend_kernel": "allocate_extend",
    "common.write_req_to_token_pool_triton": "no_triton",
    "position.compute_position_kernel": "no_triton",
}
# SGLang has plain torch beside these too, and takes the kernel only for CUDA tensors.
CUDA_ONLY = (
    "async_probe._assert_no_nan_kernel",
    # It needs the variable-length gathers of CUDA's collectives.
    "dp_attention._dequant_per_token_group_fp8_kernel",
    "logit_bias._*_logit_bias_kernel",
    "logsumexp._row_logsumexp*_kernel",
    "small_copy._write_host_ints_kernel",
    "softcap._gathered_softcap_logits_kernel",
    "synthid_triton.*",
    "textseal_selector.*",
    "lmhead_splitk_fp32.*",
    "token_filter_ops.*",
    "vocab_parallel_embedding._vocab_parallel_embedding_kernel",
)


def platform_lacks_triton(scheduler):
    from sglang.srt.platforms import current_platform

    return hasattr(current_platform, "capabilities") and not current_platform.capabilities.supports_triton


def test_each_reachable_kernel_is_accounted_for(bench):
    patches, refused, lacks_triton = selected_patches(), SUPPORT.refused(), bench(platform_lacks_triton)
    harmless = [
        *(kernel for kernel, patch in REPLACED.items() if patch in patches),
        *(kernel for kernel, feature in REFUSED.items() if feature in refused),
        *(kernel for kernel, patch in WITHOUT_CAPABILITY.items() if lacks_triton or patch in patches),
        *FOR_DRAFTS,
        *CUDA_ONLY,
    ]
    kernels = reachable_kernels()
    assert kernels.keys() >= REPLACED.keys() | WITHOUT_CAPABILITY.keys(), "the scan misses kernels"
    assert not {name: users for name, users in kernels.items() if not any(fnmatch(name, p) for p in harmless)}
