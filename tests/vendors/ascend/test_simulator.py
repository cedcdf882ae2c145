"""The simulator as a user starts it."""

import json
import signal
import sys
from pathlib import Path

import pytest

from dlpatch.vendors.ascend.simulator.counts import read_counts
from tests.support import processes

pytestmark = [pytest.mark.vendor_library, pytest.mark.slow]

HERE = Path(__file__).parent
CHIPS = ["A2", pytest.param("A3", marks=pytest.mark.long), "310P"]
NORM = """
import os, torch, torch_npu
x = torch.ones(2, 64, device="npu")
for _ in range(3):
    torch_npu.npu_rms_norm(x, x[0])
torch.npu.synchronize()
print(torch.npu.get_device_name(), torch.npu.device_count(), torch.npu.mem_get_info()[1], flush=True)
os.kill(os.getpid(), 9)
"""


def dlpatch(*arguments, **options):
    variables = {"OMP_NUM_THREADS": 1, "TORCH_DEVICE_BACKEND_AUTOLOAD": None}
    return processes.dlpatch(*arguments, cwd=processes.ROOT, timeout=900, **variables, **options)


def python(*arguments, chip="A2", **options):
    simulated = "--vendor", "ascend", "--simulate", "--chip", chip
    return dlpatch("run", *simulated, "--", sys.executable, *arguments, **options)


@pytest.mark.parametrize("chip", CHIPS)
def test_on_the_simulated_chip(chip):
    python("-m", "pytest", "-q", "-p", "no:cacheprovider", str(HERE / "simulated"), chip=chip)


@pytest.mark.parametrize("chip", CHIPS)
def test_verify_passes_and_says_that_it_was_simulated(chip):
    result = dlpatch("verify", "--vendor", "ascend", "--simulate", "--chip", chip, "--json")
    record = json.loads(result.stdout)
    assert (record["facts"]["chip"], record["facts"]["runtime"]) == (chip, "simulated")
    assert "never run on a real device" in " ".join(record["caveats"])
    assert record["versions"]["torch_npu"]


@pytest.mark.parametrize(
    ("cann", "version"), [("8.3", "8.3.RC1"), pytest.param("9", "9.0.0", marks=pytest.mark.long)]
)
def test_verify_passes_under_the_other_releases_of_cann(cann, version):
    result = dlpatch("verify", "--vendor", "ascend", "--simulate", "--cann", cann, "--json")
    assert json.loads(result.stdout)["facts"]["cann"] == version


@pytest.mark.build
def test_first_use_builds_it_and_ops_are_logged_once_and_counted_past_a_kill(tmp_path):
    result = python(
        "-c",
        NORM,
        chip="A3",
        code=None,
        XDG_CACHE_HOME=str(tmp_path / "cache"),
        DLPATCH_LOG="debug",
        DLPATCH_SIMULATOR_OPTIONS=f"devices=4,memory=0.5,counts={tmp_path / 'counts'}",
        ASCEND_RT_VISIBLE_DEVICES="3,1,0",
    )
    assert result.returncode in (-signal.SIGKILL, 128 + signal.SIGKILL), result.stderr
    assert result.stdout.split() == ["Ascend910_9382", "3", str(2**29)], result.stderr
    assert result.stderr.count("first use of npu_rms_norm") == 1
    assert read_counts(tmp_path / "counts") == {"npu_rms_norm": 3, "waits": 1, "wait at <string>:6": 1}
    assert list((tmp_path / "cache").rglob("libascendcl.so"))


def test_a_missing_compiler_is_named(tmp_path):
    result = python("-c", "pass", XDG_CACHE_HOME=str(tmp_path), CC="no-such-cc", code=2)
    assert "needs `no-such-cc`" in result.stderr
    assert "Traceback" not in result.stderr


def test_a_function_without_a_model_is_named():
    code = "import torch, torch_npu; torch.ones(2, device='npu').untyped_storage()._share_npu_()"
    result = python("-c", code, code=1, PYTORCH_NPU_ALLOC_CONF="expandable_segments:True")
    assert "aclrtMemExportToShareableHandle, a CANN function that it has no model of" in result.stderr


def test_it_is_never_chosen_by_itself():
    result = dlpatch("verify", "--vendor", "ascend", code=2)
    assert "CANN does not load" in result.stderr
    assert "--simulate" in result.stderr


@pytest.mark.parametrize("chip", ["A2", "310P"])
def test_two_devices_run_collectives(chip, tmp_path):
    result = python("-m", "tests.vendors.ascend.two_ranks", str(tmp_path / "store"), chip=chip)
    assert sorted(result.stdout.split()) == ["npu:0", "npu:1"]


def test_four_devices_exchange_tokens_through_the_all_to_all_ops(tmp_path):
    options = {"chip": "A3", "DLPATCH_SIMULATOR_OPTIONS": "devices=4", "GLOO_SOCKET_IFNAME": "lo"}
    python("-m", "tests.vendors.ascend.all_to_all", str(tmp_path / "store"), **options)


@pytest.mark.long
@pytest.mark.parametrize("chip", ["A2", "310P"])
def test_the_trial_at_start_raises_no_false_alarm_at_real_models_sizes(chip):
    python("-m", "tests.kernels.trial_of_real_specs", chip=chip)
