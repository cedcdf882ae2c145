"""Says why CANN cannot reach a card on this host, and what to do about it."""

from __future__ import annotations

import contextlib
import os
import re
from pathlib import Path

__all__ = ["has_card", "why_cann_does_not_load", "why_no_device", "why_variables_are_unfit"]

#: Where the installers put CANN and the driver, for root and for a user.
INSTALL_ROOTS = (Path("/usr/local/Ascend"), Path(os.path.expanduser("~/Ascend")))
PCI_DEVICES = Path("/sys/bus/pci/devices")

_HUAWEI, _ACCELERATOR_CLASS = "0x19e5", "0x12"
_DRIVER_LIBRARY = re.compile(r"lib(ascend_hal|drvdsmi\w*|dcmi)\.so|undefined symbol: (hal|drv)[A-Z]")
_INSTALL_DRIVER = "Install the Ascend driver and firmware, and check that `npu-smi info` lists the cards."


def has_card() -> bool:
    """Tells whether the PCI bus has an Ascend card, with or without a driver."""
    for device in PCI_DEVICES.glob("*"):
        with contextlib.suppress(OSError):
            maker, kind = ((device / name).read_text(encoding="ascii") for name in ("vendor", "class"))
            if maker.strip() == _HUAWEI and kind.startswith(_ACCELERATOR_CLASS):
                return True
    return False


def why_cann_does_not_load(loader_error: str) -> str:
    if _DRIVER_LIBRARY.search(loader_error):
        folders = [root / "driver/lib64" for root in INSTALL_ROOTS]
        found = next((folder for folder in folders if (folder / "driver/libascend_hal.so").exists()), None)
        if found is None:
            return (
                f"The Ascend driver is missing. {_INSTALL_DRIVER} "
                f"A container needs the host's {INSTALL_ROOTS[0]}/driver mounted."
            )
        return (
            "The Ascend driver's libraries are not on the search path. "
            f"Run `export LD_LIBRARY_PATH={found}/driver:{found}/common:$LD_LIBRARY_PATH`."
        )
    if script := _set_env_script():
        return f"CANN is installed, but its variables are not in effect. Run `source {script}`."
    return (
        f"No CANN was found under {' or '.join(map(str, INSTALL_ROOTS))}. Install its toolkit and the ops "
        "package for your chip, and run `source set_env.sh` in its folder."
    )


def why_variables_are_unfit() -> str | None:
    """Names what torch_npu would miss at its import, on a host whose libraries load even so."""
    for name in ("ASCEND_HOME_PATH", "ASCEND_OPP_PATH"):
        folder = os.environ.get(name)
        if not folder or not os.path.isdir(folder):
            problem = f"names {folder}, which is no folder" if folder else "is not set"
            return f"{name} {problem}. Run `source {_set_env_script() or 'set_env.sh'}`, which CANN brings."
    return None


def why_no_device(device_files: Path) -> str:
    nodes = sorted(device_files.glob("davinci[0-9]*"))
    manager = device_files / "davinci_manager"
    if not nodes:
        return (
            f"There is no {device_files}/davinci0 or the like: the Ascend driver is missing or not loaded. "
            f"{_INSTALL_DRIVER} A container needs those files passed with --device."
        )
    if not manager.exists():
        return f"{manager} is missing. A container needs it, devmm_svm and hisi_hdc passed with --device."
    if not os.access(manager, os.R_OK | os.W_OK):
        return f"This user may not open {manager}. Join the group that owns it, usually HwHiAiUser."
    if visible := os.environ.get("ASCEND_RT_VISIBLE_DEVICES"):
        return (
            f"ASCEND_RT_VISIBLE_DEVICES is {visible!r}. It takes ids from 0 to {len(nodes) - 1} here, in "
            "rising order. If it is right, check `npu-smi info`."
        )
    return "Check that `npu-smi info` lists the cards as healthy, and that no other container holds them."


def _set_env_script() -> Path | None:
    home = os.environ.get("ASCEND_HOME_PATH")
    # Before CANN 8.5 the script lies beside the folders of the versions, and later inside them.
    folders = [Path(home), Path(home).parent] if home else []
    folders += [root / name for root in INSTALL_ROOTS for name in ("cann", "ascend-toolkit")]
    return next((script for folder in folders if os.path.isfile(script := folder / "set_env.sh")), None)
