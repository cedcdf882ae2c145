"""Carries out an install plan with pip or uv, in the running interpreter's environment."""

import base64
import csv
import hashlib
import importlib.metadata
import importlib.util
import io
import os
import re
import shutil
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Callable
from pathlib import Path

from packaging.utils import canonicalize_name

from dlpatch.errors import InstallError
from dlpatch.index.client import Index, Link
from dlpatch.index.download import copy_members
from dlpatch.index.settings import IndexSettings
from dlpatch.index.wheels import is_compiled
from dlpatch.install.plan import Plan

__all__ = ["install", "installed_versions", "installer_command", "portable_wheel"]


def install(plan: Plan, index: Index, report: Callable[[str], None]) -> None:
    """Installs the plan, and calls `report` before each step. Raises InstallError.

    The engine is installed last, so that a failed install never looks complete.
    """
    command, variables = installer_command(index.settings)

    def run(step: str, *arguments: str) -> None:
        report(step)
        if code := subprocess.run([*command, *arguments], env=os.environ | variables).returncode:
            raise InstallError(
                f"{plan.engine} {plan.version} was not installed, because the installer exited with the code "
                f"{code}. Its output above gives the reason."
            )

    with tempfile.TemporaryDirectory(prefix="dlpatch-") as folder:
        engine = f"{plan.engine}=={plan.version}"
        if plan.foreign_wheel:
            report(f"No wheel fits this host, so the Python files of {plan.foreign_wheel.filename} are used.")
            engine = str(portable_wheel(index, plan.foreign_wheel, Path(folder)))
        run(f"[1/2] Installing what {plan.engine} needs", *plan.packages)
        run(f"[2/2] Installing {plan.engine} {plan.version}", "--no-deps", *plan.without_dependencies, engine)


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


def portable_wheel(index: Index, link: Link, folder: Path) -> Path:
    """Writes a copy of the official wheel without its compiled files, tagged for any host."""
    partial = folder / "members.zip"
    copy_members(index, link, lambda name: not is_compiled(name) and not name.endswith("/"), partial)
    path = folder / ("-".join(link.filename.split("-")[:2]) + "-py3-none-any.whl")
    record = io.StringIO()
    with zipfile.ZipFile(partial) as official, zipfile.ZipFile(path, "w") as wheel:
        for info in official.infolist():
            content = official.read(info)
            if info.filename.endswith(".dist-info/WHEEL"):
                content = re.sub(rb"(?m)(^Tag: .*\n)+", b"Tag: py3-none-any\n", content)
            if info.filename.endswith(".dist-info/RECORD"):
                record_name = info.filename
            elif not content.startswith(b"\x7fELF"):
                checksum = base64.urlsafe_b64encode(hashlib.sha256(content).digest()).decode().rstrip("=")
                csv.writer(record).writerow([info.filename, f"sha256={checksum}", len(content)])
                wheel.writestr(info.filename, content)
        wheel.writestr(record_name, f"{record.getvalue()}{record_name},,\r\n")
    return path


def _tool_path() -> str:
    return os.pathsep.join([os.path.dirname(sys.executable), os.environ.get("PATH", os.defpath)])


def _made_by_uv() -> bool:
    config = Path(sys.prefix, "pyvenv.cfg")
    return config.is_file() and bool(re.search(r"(?m)^uv\s*=", config.read_text(encoding="utf-8")))
