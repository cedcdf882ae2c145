"""The stand-ins do what vLLM's kernels do, and no kernel of its runner is left without one or a refusal."""

import ast
import json
import re
from importlib.metadata import distribution, version
from pathlib import Path

import numpy as np
import pytest

from dlpatch.engines.vllm.pack import pack
from dlpatch.engines.vllm.patches.stand_ins import KERNELS
from dlpatch.engines.vllm.support import SUPPORT
from tests.engines.harness.protocol import is_before
from tests.engines.harness.running.processes import TIMEOUT
from tests.engines.vllm_tests.stand_ins.comparison import DRAWS, LOGITS
from tests.engines.vllm_tests.starts import since
from tests.support.processes import python

pytestmark = [pytest.mark.on_host, since("0.34")]

RUNNER_FOLDERS = ("v1/worker", "v1/sample", "v1/spec_decode", "v1/structured_output")
# The kernels without a stand-in, by the row of the support table that refuses their feature.
REFUSED_AS = {
    "replayed_states": r"replayssm|recoverssm",
    "context_parallel": r"pcp_manager",
    "thinking_budget": r"thinking_budget",
    "trace_replay": r"trace_replay",
    "watermarking": r"watermark",
    "sharded_sampling": r"batch_shard|draft_logits",
    "sampling_mask": r"sample\.output",
    "nan_counts": r"metrics\.logits",
    "other_drafters": r"spec_decode\.(suffix|xpress|dflash2|dspark|dspine|lilicorr)",
}
NEVER_LAUNCHED = [
    r"adaptive_verification|acceptance_estimator|spec_decode\.fly",  # `options.py` refuses these values
    r"sample\.ops\.",  # they are behind the stand-in for `apply_top_k_top_p`
    r"ubatch_utils",  # `Forward` splits the batch
    r"mamba_utils|model_states\.mamba_hybrid",  # `patches/groups.py` replaces the methods that copy states
    r"worker\.utils:_zero_kv",  # `Runner` has a zeroer of its own
    r"worker\.utils:_copy_runs",  # only for a device of CUDA's type, which has Triton
]
if is_before("vllm", "0.35"):
    NEVER_LAUNCHED.append("multi_module_mtp")  # `combinations.py` refuses it
if is_before("vllm", "0.36"):
    NEVER_LAUNCHED.append("cp_utils")  # `context_parallel/settings.py` refuses it
# On the host the first two are torch already. The others serve block verification, or another kernel.
NOT_COMPARED = r"greedy_argmax|apply_top_k_top_p_pytorch|_cumulative_log_p|_residual_mass|_pad_dflash"


def declared_kernels():
    patches = [patch for patch in pack.patches if patch.condition.admits(version("vllm"))]
    return {kernel for patch in patches for kernel in KERNELS.get(patch.id.removeprefix("vllm."), ())}


def kernels_of_the_runner():
    """Lists the Triton functions that are launched, and not only called by other kernels."""
    root = Path(distribution("vllm").locate_file("vllm"))
    sources = {path: path.read_text() for folder in RUNNER_FOLDERS for path in (root / folder).rglob("*.py")}
    launched = {name for text in sources.values() for name in re.findall(r"(\w+)\[", text)}
    return {
        f"{'.'.join(path.relative_to(root.parent).with_suffix('').parts)}:{node.name}"
        for path, text in sources.items()
        if "triton.jit" in text
        for node in ast.walk(ast.parse(text))
        if isinstance(node, ast.FunctionDef)
        and any("triton.jit" in ast.unparse(decorator) for decorator in node.decorator_list)
        and (node.name in launched or node.name.endswith("kernel"))
    }


def test_each_kernel_of_the_runner_has_a_stand_in_or_is_refused():
    kernels = kernels_of_the_runner()
    assert len(kernels) > 60
    absent = "|".join(
        [*NEVER_LAUNCHED, *(pattern for key, pattern in REFUSED_AS.items() if SUPPORT.refusal(key))]
    )
    assert sorted(kernel for kernel in kernels - declared_kernels() if not re.search(absent, kernel)) == []


@pytest.fixture(scope="module")
def compared(target):
    variables = target.environment()
    return json.loads(
        python("-m", f"{__package__}.comparison", timeout=TIMEOUT, **variables).stdout.splitlines()[-1]
    )


def test_the_stand_ins_give_what_the_kernels_give(compared):
    assert len(compared["differences"]) > 14
    assert {name: found[:2] for name, found in compared["differences"].items() if found} == {}


def test_each_kernel_was_compared_and_none_runs_beside_its_stand_in(compared):
    assert compared["launched_by_ours"] == []
    assert {
        name for name in declared_kernels() - set(compared["launched"]) if not re.search(NOT_COMPARED, name)
    } == set()
    assert set(compared["launched"]) <= declared_kernels()


def test_both_draw_from_the_same_distribution(compared):
    probabilities = np.exp(LOGITS) / np.exp(LOGITS).sum()
    is_possible = probabilities > 0
    for counts in map(np.array, compared["draws"]):
        expected = DRAWS * probabilities[is_possible]
        assert counts[is_possible].sum() == DRAWS
        assert ((counts[is_possible] - expected) ** 2 / expected).sum() < 17, counts
