"""Carries out an install plan with pip or uv, in the running interpreter's environment."""

import importlib.metadata
import importlib.util
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from packaging.utils import canonicalize_name

from dlpatch.errors import InstallError
from dlpatch.index.client import Index
from dlpatch.index.settings import IndexSettings
from dlpatch.install import interruptions
from dlpatch.install.plan import Plan, misfits
from dlpatch.install.portable import portable_torchvision, portable_wheel

__all__ = ["install", "installed_versions", "installer_command"]


def install(plan: Plan, index: Index, report: Callable[[str], None]) -> None:
    """Installs the plan, and calls `report` before each step. Raises InstallError.

    The engine is installed last, so that a failed install never looks complete.
    """
    command, variables = installer_command(index.settings)
    failure = f"{plan.engine} {plan.version} was not installed, because"

    def run(step: str, *arguments: str) -> None:
        report(step)
        if code := subprocess.run([*command, *arguments], env=os.environ | variables).returncode:
            raise InstallError(
                f"{failure} the installer exited with the code {code}. Its output above gives the reason."
            )

    with tempfile.TemporaryDirectory(prefix="dlpatch-") as folder, interruptions.installing() as unfinished:
        last = [*plan.without_dependencies]
        if plan.cuda_torchvision:
            report("The index has no torchvision for a CPU torch, so only its Python files are used.")
            last.append(str(portable_torchvision(index, plan.cuda_torchvision, Path(folder))))
        engine = f"{plan.engine}=={plan.version}"
        if plan.foreign_wheel:
            report(f"No wheel fits this host, so the Python files of {plan.foreign_wheel.filename} are used.")
            engine = str(portable_wheel(index, plan.foreign_wheel, Path(folder)))
        for name in unfinished:
            report(f"An interrupted install left a part of {name}, which is installed again.")
        run(f"[1/2] Installing what {plan.engine} needs", *plan.packages)
        run(f"[2/2] Installing {plan.engine} {plan.version}", "--no-deps", *last, engine)
    found = installed_versions()
    for name in (canonicalize_name(each.name) for each in misfits(plan.beside_torch, found)):
        raise InstallError(
            f"{plan.engine} {plan.version} cannot be used yet, because {name} {found.get(name, '(none)')} "
            f"does not fit torch {found.get('torch')}. Install one that does, and run this command again."
        )


def installed_versions() -> dict[str, str]:
    """Returns the installed versions by canonical name. Of two copies, the first on `sys.path` counts."""
    found = reversed([distribution.metadata for distribution in importlib.metadata.distributions()])
    return {canonicalize_name(data["Name"]): data["Version"] for data in found if data and "Name" in data}


def installer_command(settings: IndexSettings) -> tuple[list[str], dict[str, str]]:
    """Returns this environment's install command, and the variables that give it the user's settings."""
    uv = shutil.which(os.environ.get("UV") or "uv", path=_tool_path())
    has_pip = importlib.util.find_spec("pip") is not None
    if uv and (_made_by_uv() or not has_pip):
        command = [uv, "pip", "install", "--python", sys.executable]
        if "UV_COMPILE_BYTECODE" not in os.environ:
            command.append("--compile-bytecode")
        if settings.no_index:
            command.append("--no-index")
        return command, settings.uv_environment()
    # The engine's own metadata asks for CUDA packages, which pip would report as conflicts.
    options = ["install", "--compile", "--no-warn-conflicts"]
    if has_pip:
        return [sys.executable, "-m", "pip", *options], settings.pip_environment()
    if pip := shutil.which("pip") or shutil.which("pip3"):
        return [pip, "--python", sys.executable, *options], settings.pip_environment()
    raise InstallError(
        f"This environment has neither pip nor uv. Run `{sys.executable} -m ensurepip`, or put uv on PATH."
    )


def _tool_path() -> str:
    return os.pathsep.join([os.path.dirname(sys.executable), os.environ.get("PATH", os.defpath)])


def _made_by_uv() -> bool:
    config = Path(sys.prefix, "pyvenv.cfg")
    return config.is_file() and bool(re.search(r"(?m)^uv\s*=", config.read_text(encoding="utf-8")))
