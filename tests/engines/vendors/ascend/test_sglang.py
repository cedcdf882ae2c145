"""The workarounds for SGLang on Ascend, and updates of its weights."""

import copy
import subprocess
import sys

import pytest

from tests.engines.harness.checks import compare, situations
from tests.engines.harness.models import checkpoint, custom_checkpoint
from tests.engines.harness.models.architectures import ARCHITECTURES
from tests.engines.harness.text import random_prompt
from tests.engines.sglang_tests.test_models import update_weights

pytestmark = [pytest.mark.long, pytest.mark.engine("sglang")]

SCRIPT = """
import sys
from sglang.srt.arg_groups.overrides import resolving_view
from sglang.srt.server_args import ServerArgs
import sglang.srt.layers.layernorm

args = ServerArgs(model_path=sys.argv[1])
args.resolve_once()
chosen = resolving_view(args)
assert chosen.device == "npu"
backends = chosen.attention_backend, chosen.prefill_attention_backend
assert backends == ("dlpatch", None), f"the NPU backend's attention was chosen: {backends}"
modules = [module for name, module in sys.modules.items() if name.startswith("sglang.")]
assert not [module for module in modules if vars(module).get("_is_npu")]
"""


def start(target, **environment):
    command = target.command(sys.executable, "-c", SCRIPT, checkpoint("llama"))
    return subprocess.run(command, env=target.environment(**environment), capture_output=True, text=True)


def test_no_module_takes_the_npu_path(target):
    done = start(target)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(
    ("patch", "failure"), [("no_npu_backend", "sgl_kernel_npu"), ("no_npu_defaults", "attention was chosen")]
)
def test_without_a_workaround_it_does(target, patch, failure):
    done = start(target, DLPATCH_DISABLE=f"ascend_sglang.{patch}")
    assert done.returncode != 0 and failure in done.stderr, done.stderr


FILL = """
import sglang, torch, torch_npu
x, index = torch.arange(6.0).view(2, 3).npu(), torch.tensor([0, 2]).npu()
assert x.index_fill(1, index, 9).tolist() == [[9, 1, 9], [9, 4, 9]] and x.sum() == 15
assert x.index_fill_(0, index[:1], -1) is x and x.tolist() == [[-1, -1, -1], [3, 4, 5]]
"""


@pytest.mark.parametrize("without", [None, "fill_by_putting", "fill_a_copy_by_putting"])
def test_index_fill_works_on_310p_only_with_its_patches(target, without):
    target = copy.copy(target)
    target.chip = "310P"
    command = target.command(sys.executable, "-c", FILL)
    variables = target.environment(DLPATCH_DISABLE=f"ascend_sglang.{without}" if without else "")
    result = subprocess.run(command, env=variables, capture_output=True, text=True, check=False)
    assert "not built for 310P" in result.stderr if without else result.returncode == 0, result.stderr


def test_experts_follow_an_update_of_the_weights(target):
    """On 310P they are in NZ by then, and the loader writes one expert at a time."""
    config, weights = ARCHITECTURES["qwen3_moe"]()
    changed = {name: -value if "experts" in name else value for name, value in weights.items()}
    other = custom_checkpoint("other_experts", config, changed)
    with target.offline(situations.small_options(target, "qwen3_moe", "float16")) as engine:
        assert engine.run(update_weights, other)[0]
        compare.assert_all_greedy(other, situations.answer(engine, [random_prompt(9, "new")], [8]), "float16")
