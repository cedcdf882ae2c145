"""Asks dlpatch, in a child process, which of the adapter's patches it selects."""

from functools import cache

from tests.support.processes import python

_SCRIPT = """
import dlpatch
print(*(patch.id for patch in dlpatch.apply(engine="sglang").patches if patch.state != "skipped"))
"""


@cache
def selected_patches():
    """Returns the names of the adapter's patches that apply to the installed release on a CPU."""
    ids = python("-c", _SCRIPT, DLPATCH_VENDOR="cpu").stdout.split()
    return sorted({name.removeprefix("sglang.") for name in ids if name.startswith("sglang.")})


def without(patch):
    """Returns the variables that switch the patch off."""
    return {"DLPATCH_DISABLE": f"sglang.{patch}"}
