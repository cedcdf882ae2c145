"""An op that is declared in one new file is dispatched, verified, saved and replayed."""

import json
from pathlib import Path

from tests.support.processes import ROOT, python

SCRIPT = """
import json, sys
from pathlib import Path
import torch
from dlpatch.kernels import ops

ops.__path__.append(sys.argv[1])

from dlpatch.kernels.dispatch import Dispatcher, Switches
from dlpatch.kernels.ops.softcap import SoftCap, SoftCapSpec
from dlpatch.vendors.verification import Verification
from tests.kernels.faulty_vendor import vendor

class Clamps(SoftCap):
    def __call__(self, x):
        return x.clamp(-self.spec.cap, self.spec.cap)

vendor.kernels = lambda: [Clamps]
folder = Path(sys.argv[2])
dispatcher = Dispatcher("acme", [Clamps], vendor.limits(), Switches(compare=folder))
output = dispatcher.build(SoftCap, SoftCapSpec(dtype=torch.float32, cap=2.0))(torch.tensor([1.0, 3.0]))
(saved,) = folder.iterdir()
verification = Verification(vendor)
results = verification.run("soft_cap", timed=False) + verification.replay(saved)
print(json.dumps([output.tolist(), *verification.record(results)["results"]]))
"""


def test_one_file_is_enough(tmp_path):
    done = python("-c", SCRIPT, Path(__file__).with_name("new_op"), tmp_path, cwd=ROOT, DLPATCH_VENDOR="none")
    output, verified, replayed = json.loads(done.stdout.splitlines()[-1])
    assert output == [1, 2]
    assert (verified["op"], verified["tolerance"], verified["kernel_cases"]) == ("soft_cap", 0.01, 2)
    assert [failure.split(",")[0] for failure in verified["failures"]] == ["cap 0.5"]
    (failure,) = replayed["failures"]
    assert "SoftCapSpec(dtype=torch.float32, cap=2.0): error" in failure
