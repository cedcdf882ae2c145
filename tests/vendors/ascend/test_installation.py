"""Detection, limits and the messages for a broken installation. None of it needs torch_npu."""

import subprocess

import pytest
from packaging.version import Version

from dlpatch.errors import VendorError
from dlpatch.vendors.ascend import chips, installation, vendor
from dlpatch.vendors.ascend.simulator import settings

CANN = """
#include <string.h>
const char *aclrtGetSocName(void) { return SOC; }
int aclsysGetCANNVersion(int package, char *version) { strcpy(version, "8.3.RC1"); return 0; }
"""


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Sets up a machine with these distributions, device files and CANN library."""

    def forget():
        installation.cann.cache_clear()
        installation.chip.cache_clear()

    def set_up(torch="2.13.0+cpu", torch_npu="2.13.0", soc="Ascend910B3", has_cann=True, device=True):
        versions = {"torch": torch, "torch_npu": torch_npu}
        monkeypatch.setattr(
            installation, "installed_version", lambda name: versions[name] and Version(versions[name])
        )
        if device:
            (tmp_path / "davinci0").touch()
        if has_cann:
            name = f'"{soc}"' if soc else "0"
            command = [
                "cc",
                "-shared",
                "-fPIC",
                f"-DSOC={name}",
                "-o",
                tmp_path / "libascendcl.so",
                "-xc",
                "-",
            ]
            subprocess.run(command, input=CANN, text=True, check=True)

    (tmp_path / "davinci_manager").touch()
    monkeypatch.setattr(installation, "DEVICE_FILES", tmp_path)
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path))
    monkeypatch.delenv("TORCH_DEVICE_BACKEND_AUTOLOAD", raising=False)
    forget()
    yield set_up
    forget()


@pytest.mark.parametrize(
    ("soc", "chip"),
    [("Ascend910B2C", "A2"), ("Ascend910B4-1", "A2"), ("Ascend910_9382", "A3"), ("Ascend310P3", "310P")],
)
@pytest.mark.build
def test_a_device_is_detected_with_its_chip_and_versions(machine, soc, chip):
    machine(soc=soc, torch_npu="2.13.0.post1")
    assert vendor.detect()
    expected = {
        "chip": chip,
        "soc": soc,
        "cann": "8.3.RC1",
        "torch_npu": "2.13.0.post1",
        "runtime": "hardware",
    }
    assert vendor.facts() == expected
    assert "never run on a real device" in " ".join(vendor.caveats())


@pytest.mark.parametrize("setup", [{"torch_npu": None, "has_cann": False}, {"soc": None}])
@pytest.mark.build
def test_a_machine_without_a_device_is_not_ascend(machine, setup):
    machine(device=False, **setup)
    assert not vendor.detect()


@pytest.mark.parametrize(
    ("setup", "remedy"),
    [
        ({"torch": "2.12.0"}, r"built for torch 2.13.0, but torch 2.12.0 .*'torch_npu==2.12.0.\*'"),
        ({"torch_npu": None}, "dlpatch install ENGINE --vendor ascend"),
        ({"torch": "2.7.1", "torch_npu": "2.7.1"}, "2.8.0 or later"),
        ({"has_cann": False}, "set_env.sh"),
        ({"has_cann": False, "device": False}, "--simulate.*uninstall torch_npu"),
        ({"soc": None}, "npu-smi"),
        ({"soc": "Ascend910B"}, "Ascend910B, and dlpatch knows the limits of A2, A3, 310P"),
    ],
)
@pytest.mark.build
def test_a_broken_installation_says_how_to_fix_it(machine, setup, remedy):
    machine(**setup)
    with pytest.raises(VendorError, match=remedy):
        vendor.detect()


@pytest.mark.parametrize(
    ("soc", "version", "runs_alone", "graphs"),
    [
        ("Ascend910B3", "2.8.0", True, False),
        ("Ascend910B3", "2.8.0.post2", True, True),
        ("Ascend910B3", "2.9.0rc1", False, True),
        ("Ascend910_9382", "2.13.0", False, True),
        ("Ascend310P3", "2.13.0", True, False),
    ],
)
@pytest.mark.build
def test_limits_follow_the_chip_and_the_release(machine, soc, version, runs_alone, graphs):
    machine(soc=soc, torch=Version(version).base_version, torch_npu=version)
    limits = vendor.limits()
    assert (limits.cached_prefill_runs_alone, limits.captures_graphs) == (runs_alone, graphs)


def test_every_chip_can_be_simulated():
    assert [chips.chip_of(soc).name for soc in settings.SOC_NAMES.values()] == list(vendor.simulated_chips)
    assert {chip.name for chip in chips.CHIPS} == set(vendor.simulated_chips)


def test_options_forgive_case_and_spaces():
    parsed = settings.parse(" 310p ", " Devices = 4, memory=0.5,refuse_mixed_batch=0,")
    assert parsed == settings.Settings("310P", devices=4, memory_gib=0.5, refuse_mixed_batch=False)


@pytest.mark.parametrize("options", ["device=2", "devices=0", "devices=two", "memory=nan", "counts="])
def test_a_bad_option_is_named(options):
    with pytest.raises(VendorError, match=f"{options}.*It takes devices="):
        settings.parse("A2", options)
