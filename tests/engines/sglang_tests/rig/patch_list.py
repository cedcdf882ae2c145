"""Asks dlpatch, in a child process, which of the adapter's patches it selects."""

import os
import subprocess
import sys
from functools import cache

_SCRIPT = """
import dlpatch
print(*(patch.id for patch in dlpatch.apply(engine="sglang").patches if patch.state != "skipped"))
"""


@cache
def selected_patches():
    """Returns the names of the adapter's patches that apply to the installed release on a CPU."""
    environment = os.environ | {"DLPATCH_VENDOR": "cpu"}
    ids = subprocess.check_output([sys.executable, "-c", _SCRIPT], env=environment, text=True).split()
    return sorted({name.removeprefix("sglang.") for name in ids if name.startswith("sglang.")})
