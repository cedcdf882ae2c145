"""Detection, limits and the messages for a broken installation. None of it needs torch_npu."""

import subprocess

import pytest
from packaging.version import Version

from dlpatch.errors import VendorError
from dlpatch.runtime.activation import Runtime
from dlpatch.runtime.status import build_report
from dlpatch.vendors import foreign
from dlpatch.vendors.ascend import chips, diagnosis, installation, tuning, vendor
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
    monkeypatch.setattr(diagnosis, "PCI_DEVICES", tmp_path / "pci")
    monkeypatch.setattr(diagnosis, "INSTALL_ROOTS", (tmp_path / "Ascend",))
    monkeypatch.setattr(foreign, "torch_build", lambda: "cpu")
    for name in ("LD_LIBRARY_PATH", "ASCEND_HOME_PATH", "ASCEND_OPP_PATH"):
        monkeypatch.setenv(name, str(tmp_path))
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


def status():
    return build_report(Runtime(), [])


def touch(path, text=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


@pytest.mark.build
class TestStatusNamesTheCauseAndTheRemedy:
    @pytest.fixture(autouse=True)
    def detected(self, monkeypatch):
        monkeypatch.delenv("DLPATCH_VENDOR", raising=False)

    def test_on_a_sound_host_there_is_none(self, machine):
        machine()
        report = status()
        assert (report.vendor, report.errors, len(report.warnings)) == ("ascend", [], 1)

    @pytest.mark.parametrize("folder", ["cann", "ascend-toolkit"])
    def test_set_env_is_not_sourced(self, machine, tmp_path, monkeypatch, folder):
        machine(has_cann=False)
        monkeypatch.delenv("ASCEND_HOME_PATH")
        assert "No CANN was found" in status().errors[0]
        touch(script := tmp_path / "Ascend" / folder / "set_env.sh")
        assert f"variables are not in effect. Run `source {script}`." in status().errors[0]

    def test_the_libraries_load_without_set_env(self, machine, monkeypatch):
        machine()
        monkeypatch.delenv("ASCEND_OPP_PATH")
        assert "ASCEND_OPP_PATH is not set. Run `source set_env.sh`" in status().warnings[0]

    def test_the_drivers_library_is_missing(self, machine, tmp_path):
        machine(has_cann=False, device=False)
        touch(driver := tmp_path / "elsewhere/libascend_hal.so")
        build = ["cc", "-shared", "-Wl,--no-as-needed", "-xc", "/dev/null", "-o"]
        subprocess.run([*build, driver], check=True)
        subprocess.run(
            [*build, tmp_path / "libascendcl.so", f"-L{driver.parent}", "-lascend_hal"], check=True
        )
        assert "The Ascend driver is missing. Install" in status().errors[0]
        touch(tmp_path / "Ascend/driver/lib64/driver/libascend_hal.so")
        assert f"export LD_LIBRARY_PATH={tmp_path}/Ascend/driver/lib64/driver:" in status().errors[0]

    def test_a_card_without_a_loaded_driver_is_not_left_for_the_cpu(self, machine, tmp_path):
        machine(soc=None, device=False)
        touch(tmp_path / "pci/0000:c1:00.0/vendor", "0x19e5\n")
        touch(tmp_path / "pci/0000:c1:00.0/class", "0x020000\n")
        assert not vendor.detect(), "a network card of the same maker"
        touch(tmp_path / "pci/0000:c1:00.0/class", "0x120000\n")
        assert "the Ascend driver is missing or not loaded. Install" in status().errors[0]

    def test_the_visible_devices_do_not_exist(self, machine, monkeypatch):
        machine(soc=None)
        monkeypatch.setenv("ASCEND_RT_VISIBLE_DEVICES", "4")
        assert "ASCEND_RT_VISIBLE_DEVICES is '4'. It takes ids from 0 to 0" in status().errors[0]

    def test_torch_npu_is_for_another_torch(self, machine):
        machine(torch="2.13.0+cpu", torch_npu="2.10.0.post4")
        assert "--vendor ascend --torch 2.10.0`" in status().errors[0]

    def test_torch_is_built_for_cuda(self, machine, monkeypatch):
        machine(torch="2.13.0")
        monkeypatch.setattr(foreign, "torch_build", lambda: "cuda")
        assert "only beside the CPU build. Run `pip install torch==2.13.0+cpu" in status().errors[0]


@pytest.mark.parametrize(
    ("chip", "devices", "mode"),
    [(chips.A2, 8, "AIV"), (chips.A2, 16, None), (chips.A3, 16, "AIV"), (chips.ATLAS_310P, 2, None)],
)
def test_collectives_run_on_the_vector_cores_where_hccl_allows_it(chip, devices, mode):
    assert tuning.variables(chip, devices, {})["HCCL_OP_EXPANSION_MODE"] == mode


def test_the_allocator_is_not_set_beside_torchs_own_variable():
    chosen = tuning.variables(chips.A2, 8, {"PYTORCH_ALLOC_CONF": "max_split_size_mb:64"})
    assert chosen["PYTORCH_NPU_ALLOC_CONF"] is None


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
