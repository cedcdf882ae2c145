import os

import wrapt

from tests.vendors.stand_ins.on_host import move_to_host


def pass_checks(module):
    """lmdeploy asks a real driver whether a device named cuda is there, and runs a Triton kernel on it."""
    for name in {"CudaChecker", "TritonChecker"} & set(vars(module)):
        getattr(module, name).check = lambda self: None


# The whole suite would take hours on the Triton tier under the interpreter. The tier has tests of its own.
os.environ.setdefault("DLPATCH_TRITON", "off")
move_to_host("cuda", "CUDAGraph")
for _check in ("cuda", "triton"):
    wrapt.register_post_import_hook(pass_checks, f"lmdeploy.pytorch.check_env.{_check}")
