"""Ray leaves every card visible to a worker, as the collectives need."""

import sys

import pytest

from tests.support.processes import run

pytestmark = [pytest.mark.long, pytest.mark.engine("vllm")]

SCRIPT = """
import sys, dlpatch
from ray._private.accelerators.mlu import MLUAcceleratorManager as manager
if sys.argv[1:]:
    dlpatch.apply("vllm")
manager.set_current_process_visible_accelerator_ids(["1"])
print(*manager.get_current_process_visible_accelerator_ids())
"""


@pytest.mark.parametrize(("arguments", "visible"), [(["patched"], ["0", "1"]), ([], ["1"])])
def test_ray_masks_cards_only_without_dlpatch(target, arguments, visible):
    done = run(sys.executable, "-c", SCRIPT, *arguments, **target.environment(CN_VISIBLE_DEVICES="0,1"))
    assert done.stdout.split() == visible
