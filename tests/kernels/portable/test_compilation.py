"""Every kernel compiles for real GPUs at real models' shapes, and fits into the vendor's shared memory."""

import json

import pytest

from tests.kernels.portable.common import NAMES
from tests.support.processes import ROOT, python

# torch's own product is no Triton kernel.
COMPILED = [name for name in NAMES if name != "linear"]
FAMILIES = {
    "attention": [name for name in COMPILED if name.endswith(("attention", "top_k"))],
    "products": [name for name in COMPILED if name.endswith(("linear", "experts", "lora"))],
}
FAMILIES["others"] = [name for name in COMPILED if not any(name in names for names in FAMILIES.values())]


def assert_compiles(target, dtype, names, cache):
    variables = {"TRITON_INTERPRET": None, "TRITON_CACHE_DIR": cache}
    done = python("-m", f"{__package__}.compiling", target, dtype, *names, cwd=ROOT, timeout=900, **variables)
    record = json.loads(done.stdout)
    assert record["fallbacks"] == []
    assert [each for each in record["kernels"] if each["shared_memory"] > record["limit"]] == []
    return {each["op"] for each in record["kernels"]}


def test_the_kernels_of_a_mixture_of_experts(tmp_path):
    names = ["paged_attention", "cache_write", "add_rms_norm", "rotary", "moe_routing", "experts"]
    assert assert_compiles("sm90", "bfloat16", names, tmp_path) == set(names)


@pytest.mark.long
@pytest.mark.parametrize("family", FAMILIES)
def test_every_kernel(family, tmp_path):
    assert assert_compiles("sm90", "bfloat16", FAMILIES[family], tmp_path) == set(FAMILIES[family])


@pytest.mark.long
def test_the_kernels_with_products_on_another_makers_gpu(tmp_path):
    names = ["paged_attention", "latent_attention", "index_top_k", "gated_delta", "experts"]
    names += ["w8a8_linear", "fp8_linear", "fp4_linear"]
    assert assert_compiles("gfx942", "bfloat16", names, tmp_path) == set(names)
