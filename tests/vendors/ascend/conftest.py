"""Where torch_npu is installed, test_simulator.py runs `simulated/` under `dlpatch run --simulate`."""

import os
from importlib.util import find_spec

if os.environ.get("DLPATCH_SIMULATOR"):
    collect_ignore_glob = ["test_*.py"]
else:
    collect_ignore = (
        ["simulated"] if find_spec("torch_npu") else ["simulated", "test_simulator.py", "test_prototypes.py"]
    )
    # It needs GitHub, so it runs only when it is named.
    collect_ignore.append("outside")
