"""vLLM imports and shuts down beside an older torch, and each patch that lets it is needed."""

import sys

import pytest

from tests.engines.harness.protocol import is_before
from tests.support.processes import run

pytestmark = pytest.mark.long

#: The patches that this torch needs, and how the script fails without each.
NEEDED = {}
if is_before("torch", "2.11") and not is_before("vllm", "0.34"):
    NEEDED["plain_layer_names"] = "No module named 'torch._opaque_base'"
    if is_before("torch", "2.10"):
        NEEDED["no_opaque_registry"] = "No module named 'torch._library.opaque_object'"
    else:
        NEEDED["skip_hoisted_types"] = "unexpected keyword argument 'hoist'"
if is_before("torch", "2.9"):
    NEEDED["empty_device_cache"] = "has no attribute 'empty_cache'"
if is_before("torch", "2.12"):
    NEEDED["empty_pinned_cache"] = "has no attribute 'empty_host_cache'"
#: With a newer torch, these replace its functions. They are not in `old_torch`.
ON_ANY_TORCH = {"empty_device_cache", "empty_pinned_cache"}

SCRIPT = """
import dlpatch, torch, vllm.utils.torch_utils
from dlpatch.engines.vllm.patches import old_torch
torch.accelerator.empty_cache(), torch.accelerator.empty_host_cache()
applied = {each.id.removeprefix("vllm.") for each in dlpatch.status().patches if each.state == "applied"}
print("applied:", *applied & vars(old_torch).keys())
"""


def test_exactly_the_patches_that_this_torch_needs_apply(target):
    command = target.command(sys.executable, "-c", SCRIPT)
    applied = run(*command, **target.environment()).stdout.partition("applied:")[2].split()
    assert set(applied) == NEEDED.keys() - ON_ANY_TORCH
    for name, failure in NEEDED.items():
        assert failure in run(*command, code=1, **target.environment(DLPATCH_DISABLE=f"vllm.{name}")).stderr
