"""A real engine on the Triton tier alone, under the interpreter, with its decode steps in graphs."""

import pytest

from tests.engines.harness.checks import situations
from tests.engines.harness.running.processes import python_path
from tests.engines.harness.target import Target
from tests.engines.harness.text import random_prompt
from tests.vendors.example import announce_vendor

FAMILIES = {
    "qwen3": {"paged_attention", "cache_write", "rotary", "gated_activation", "rms_norm", "add_rms_norm"},
    "deepseek_v3": {"latent_attention", "latent_cache_write", "moe_routing", "experts"},
}


@pytest.mark.long
@pytest.mark.on_host
@pytest.mark.newest
@pytest.mark.engine("sglang")
@pytest.mark.parametrize("family", FAMILIES)
def test_a_vendor_with_nothing_but_triton(target, family, tmp_path, monkeypatch):
    announce_vendor(tmp_path, "interpreted", "tests.kernels.portable.host_vendor")
    monkeypatch.setenv("PYTHONPATH", python_path(tmp_path))
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    target.release()
    own = Target(target.engine, "interpreted", cold=True)
    # The contracts' own cases have tried these kernels, and the interpreter is slow.
    changes = {"max_batch": 2, "chunk_tokens": 32, "environment": {"DLPATCH_TRIAL": "off"}}
    with own.offline(situations.small_options(own, family, "float32", **changes)) as engine:
        situations.generate(engine, [random_prompt(length, "tier") for length in (37, 5)], [4, 6])
        built = engine.observed.read("ops")
        assert FAMILIES[family] <= {op["name"] for op in built if ".portable." in op["module"]}
        missed = {op for op, reason in engine.observed.read("fallbacks") if "engine's own code" not in reason}
        assert missed <= {"top_k_top_p", "draw"}
        assert engine.observed.read("replays")
