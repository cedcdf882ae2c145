"""The checks that every vendor with stand-ins passes. The engine suite runs the engines on them."""

import json
import os
import shutil
from pathlib import Path

from dlpatch.vendors import registry
from tests.support import processes

STAND_INS = Path(__file__).parent
WITH_A_KERNEL = {
    *("linear", "rms_norm", "add_rms_norm", "rotary", "multimodal_rotary", "gated_activation"),
    *("cache_write", "paged_attention", "vision_attention", "moe_routing", "experts", "quantised_experts"),
    *("w8a8_linear", "static_w8a8_linear", "w4a8_linear", "w4a16_linear", "w8a16_linear"),
    "decode_graph",
}
PLANT = """
import importlib, inspect, sys
from dlpatch.cli.main import main
vendor, module, right, wrong, op = sys.argv[1:]
module = importlib.import_module(f"dlpatch.vendors.{vendor}.kernels.{module}")
assert right in inspect.getsource(module)
exec(inspect.getsource(module).replace(right, wrong), vars(module))
importlib.reload(sys.modules[module.__package__])
sys.exit(main(["verify", "--vendor", vendor, "--json", *([] if op == "decode_graph" else ["--op", op])]))
"""


def python(*arguments, path=(), **options):
    devices = dict.fromkeys(
        filter(None, (registry.load(name).visible_devices_variable for name in registry.BUILT_IN))
    )
    python_path = os.pathsep.join(map(str, [*path, processes.ROOT]))
    return processes.python(*arguments, **devices | options, OMP_NUM_THREADS=1, PYTHONPATH=python_path)


def verify(vendor, *options, stand_ins=None, code=0):
    path = [stand_ins or STAND_INS / vendor]
    return python("-m", "dlpatch", "verify", "--vendor", vendor, "--json", *options, path=path, code=code)


def served(done):
    results = json.loads(done.stdout)["results"]
    return {result["op"]: result["kernel_cases"] for result in results if result["dtype"] == "bfloat16"}


def copy_of_stand_ins(vendor, folder):
    return shutil.copytree(STAND_INS / vendor, folder / vendor)


def as_release(vendor, library, version, folder):
    """Returns a copy of the vendor's stand-ins in which the library is that release, or None for absent."""
    stand_ins = copy_of_stand_ins(vendor, folder)
    (record,) = stand_ins.glob(f"{library}-*.dist-info")
    shutil.rmtree(record)
    if version:
        (record := stand_ins / f"{library}-{version}.dist-info").mkdir()
        (record / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {library}\nVersion: {version}\n")
    return stand_ins


def assert_each_documented_op_has_a_kernel_and_graphs_replay(vendor, stand_ins=None):
    cases = served(verify(vendor, stand_ins=stand_ins))
    differing = {op for op, count in cases.items() if count} ^ WITH_A_KERNEL
    assert not differing, differing


def assert_a_missing_or_old_library_is_named(vendor, library, tmp_path):
    for version, words in ((None, "is not installed"), ("0.2.0+torch2.6", "0.2.0+torch2.6 is too old")):
        done = verify(vendor, stand_ins=as_release(vendor, library, version, tmp_path / str(version)), code=2)
        assert f"{library} {words}" in done.stderr and "Traceback" not in done.stderr


def choices(vendor, stand_ins=None):
    """Runs the specs of `beyond_verify.py`, and returns the names of those that a kernel serves rightly."""
    path = [stand_ins or STAND_INS / vendor]
    return set(python("-m", f"{__package__}.beyond_verify", vendor, path=path).stdout.split())


def detects(vendor, **variables):
    """Returns whether the vendor finds its device, and checks that it has loaded no torch for that."""
    script = f"import sys, dlpatch.vendors.{vendor} as it; print(it.vendor.detect(), 'torch' in sys.modules)"
    found, has_torch = python("-c", script, path=[STAND_INS / vendor], **variables).stdout.split()
    assert has_torch == "False"
    return found == "True"


def assert_caught(vendor, module, right, wrong, op):
    """Plants a fault in the source of a vendor's kernel, and expects `verify` to fail for that op alone."""
    done = python("-c", PLANT, vendor, module, right, wrong, op, path=[STAND_INS / vendor], code=1)
    assert done.stdout, done.stderr
    assert {result["op"] for result in json.loads(done.stdout)["results"] if result["failures"]} == {op}
