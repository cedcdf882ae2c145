"""SGLang's own NPU backend stays off, and would not without each workaround."""

import subprocess
import sys

import pytest

from tests.engines.harness.models import checkpoint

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
