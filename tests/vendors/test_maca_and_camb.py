"""MetaX and Cambricon against their stand-ins. The engine suite runs the engines on them."""

import json
import os
import shutil
from pathlib import Path

import pytest

from tests.support import processes

STAND_INS = Path(__file__).with_name("stand_ins")
ON_THE_REFERENCE = {"chunked_attention", "latent_cache_write", "latent_attention"}

both_vendors = pytest.mark.parametrize("vendor", ["maca", "camb"])


def python(*arguments, path=(), **options):
    devices = {"CUDA_VISIBLE_DEVICES": None, "MLU_VISIBLE_DEVICES": None}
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


@pytest.mark.slow
@both_vendors
def test_every_op_but_mla_has_a_kernel_that_verifies_and_graphs_replay(vendor):
    cases = served(verify(vendor))
    assert {op for op, count in cases.items() if not count} == ON_THE_REFERENCE
    assert cases["decode_graph"]


@pytest.mark.slow
def test_an_older_torch_mlu_ops_multiplies_int8_through_its_smooth_ops(tmp_path):
    stand_ins = copy_of_stand_ins("camb", tmp_path)
    with open(stand_ins / "torch_mlu_ops" / "__init__.py", "a") as source:
        source.write("del scaled_matmul, scaled_quantize\n")
    cases = served(verify("camb", "--op", "w8a8_linear,w4a16_linear", stand_ins=stand_ins))
    assert cases["w8a8_linear"] and not cases["w4a16_linear"]


@pytest.mark.parametrize(("vendor", "library"), [("maca", "mcoplib"), ("camb", "torch_mlu_ops")])
def test_a_missing_or_old_library_is_named(vendor, library, tmp_path):
    stand_ins = copy_of_stand_ins(vendor, tmp_path)
    (record,) = stand_ins.glob(f"{library}-*.dist-info")
    shutil.rmtree(record)
    missing = verify(vendor, stand_ins=stand_ins, code=2)
    (record := stand_ins / f"{library}-0.2.0.dist-info").mkdir()
    (record / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {library}\nVersion: 0.2.0+torch2.6\n")
    old = verify(vendor, stand_ins=stand_ins, code=2)
    for done, words in ((missing, "is not installed"), (old, "0.2.0+torch2.6 is too old")):
        assert f"{library} {words}" in done.stderr and "Traceback" not in done.stderr


@pytest.mark.parametrize(
    ("vendor", "variable"), [("maca", "CUDA_VISIBLE_DEVICES"), ("camb", "MLU_VISIBLE_DEVICES")]
)
def test_detection_goes_by_the_drivers_node_and_loads_no_torch(vendor, variable):
    script = f"import sys, dlpatch.vendors.{vendor} as it; print(it.vendor.detect(), 'torch' in sys.modules)"
    with_device = {"path": [STAND_INS / vendor]}
    assert python("-c", script, **with_device).stdout == "True False\n"
    assert python("-c", script, **with_device, **{variable: ""}).stdout == "False False\n"


FAULTS = {
    "slots that are int32": ("maca", "attention", "batch.slots.long()", "batch.slots", "cache_write"),
    "a row-major int8 weight": (
        "maca",
        "quantised",
        "weight.t(),",
        "weight.t().contiguous(),",
        "w8a8_linear",
    ),
    "swapped strides": ("maca", "moe", "bk=matrices.stride(2)", "bk=matrices.stride(1)", "experts"),
    "a token-major cache": ("camb", "attention", '"head_major"', '"token_major"', "cache_write"),
    "cos before sin": ("camb", "dense", "x[None], sin, cos", "x[None], cos, sin", "rotary"),
    "a length frozen in a graph": ("camb", "attention", "if batch.static", "if False", "decode_graph"),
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


@pytest.mark.long
@pytest.mark.parametrize("fault", FAULTS.values(), ids=FAULTS)
def test_the_stand_ins_catch(fault):
    done = python("-c", PLANT, *fault, path=[STAND_INS / fault[0]], code=1)
    assert done.stdout, done.stderr
    assert {result["op"] for result in json.loads(done.stdout)["results"] if result["failures"]} == {
        fault[-1]
    }
