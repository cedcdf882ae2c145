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


@pytest.mark.parametrize(
    ("target", "dtype"),
    [
        ("sm90", "bfloat16"),
        *(pytest.param("sm80", each, marks=pytest.mark.long) for each in ("float16", "float32")),
    ],
)
def test_the_kernels_of_a_mixture_of_experts(target, dtype, tmp_path):
    names = ["paged_attention", "cache_write", "add_rms_norm", "rotary", "moe_routing", "experts"]
    assert assert_compiles(target, dtype, names, tmp_path) == set(names)


@pytest.mark.long
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("target", ["sm90", "gfx942"])
def test_every_kernel(target, family, tmp_path):
    assert assert_compiles(target, "bfloat16", FAMILIES[family], tmp_path) == set(FAMILIES[family])
