"""Builds the stand-in CANN libraries for the installed torch_npu, once, into the cache."""

from __future__ import annotations

import hashlib
import os
import re
import shlex
import subprocess
import tempfile
from pathlib import Path

from dlpatch.errors import VendorError

__all__ = ["ALIASES", "RUNTIME", "built"]

RUNTIME = "libdlpatch_cann.so"
#: The libraries that torch_npu links or opens. Each is an empty one that depends on the runtime.
ALIASES = (
    "libascendcl.so",
    "libhccl.so",
    "libacl_op_compiler.so",
    "libacl_tdt_channel.so",
    "libge_runner.so",
    "libgraph.so",
    "libatb.so",
    "libopapi.so",
    "libnnopbase.so",
)

_SOURCES = Path(__file__).parent / "cann"
_CANN_SYMBOL = re.compile(r"(acl|Hccl|Msprof|rt[A-Z]|_ZN3atb)\w+")


def built(torch_npu: Path, cache: Path) -> Path:
    """Returns the folder of the libraries. Raises `VendorError` if they cannot be built."""
    library = torch_npu / "lib" / "libtorch_npu.so"
    digest = hashlib.sha256(f"{library.stat().st_size} {os.uname().machine}".encode())
    for source in [Path(__file__), torch_npu / "version.py", *sorted(_SOURCES.glob("*.[ch]"))]:
        digest.update(source.read_bytes())
    folder = cache / f"cann-{digest.hexdigest()[:16]}"
    if all((folder / name).exists() for name in (RUNTIME, *ALIASES)):
        return folder
    try:
        # torch_npu expects these of a CANN installation.
        for part in ("compiler", "opp", "runtime"):
            (folder / part).mkdir(parents=True, exist_ok=True)
        # Several processes may build at once: each file appears whole.
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            _compile(torch_npu, Path(scratch))
            for name in (RUNTIME, *ALIASES):
                os.replace(Path(scratch, name), folder / name)
    except OSError as error:
        raise VendorError(f"Cannot build the simulator in {folder}: {error}") from error
    return folder


def _compile(torch_npu: Path, folder: Path) -> None:
    compiler = [*shlex.split(os.environ.get("CC") or "cc"), "-std=c11", "-O1", "-fPIC"]
    _run([*compiler, "-c", *map(str, _SOURCES.glob("*.c"))], folder)
    objects = [path.name for path in folder.glob("*.o")]
    defined = _symbols("--defined-only", *objects, folder=folder)
    libraries = [*torch_npu.glob("*.so"), *torch_npu.glob("lib/*.so")]
    wanted = _symbols("-D", "--undefined-only", *map(str, libraries), folder=folder)
    own = _symbols("-D", "--defined-only", *map(str, libraries), folder=folder)
    missing = {name for name in wanted - own - defined if _CANN_SYMBOL.fullmatch(name)}
    stubs = [f'int {name}(void) {{ return sim_missing("{name}"); }}' for name in sorted(missing)]
    (folder / "missing.c").write_text("\n".join(["int sim_missing(const char *);", *stubs]))
    aliases = []
    for kernel in sorted(_kernel_names(torch_npu) - defined):
        aliases += [f"{kernel} = sim_launch;", f"{kernel}GetWorkspaceSize = sim_launch;"]
        aliases += [f"{kernel}GetMaxWorkspaceSize = sim_workspace_size;"]
    (folder / "aliases.ld").write_text("\n".join(aliases))
    link = [*compiler, "-shared", "-pthread"]
    _run([*link, f"-Wl,-soname,{RUNTIME}", "-o", RUNTIME, *objects, "missing.c", "aliases.ld"], folder)
    for name in ALIASES:
        _run([*link, f"-Wl,-soname,{name}", "-o", name, "-Wl,--no-as-needed", RUNTIME], folder)


def _kernel_names(torch_npu: Path) -> set[str]:
    """Finds the kernels' names among the library's strings, since torch_npu looks them up by name."""
    image = (torch_npu / "lib" / "libtorch_npu.so").read_bytes()
    found = {name.decode() for name in re.findall(rb"(aclnn[A-Z]\w+)\0", image)}
    return {re.sub("Get(Max)?WorkspaceSize$", "", name) for name in found}


def _symbols(*arguments: str, folder: Path) -> set[str]:
    return {line.split()[-1] for line in _run(["nm", *arguments], folder).splitlines() if line.strip()}


def _run(command: list[str], folder: Path) -> str:
    try:
        result = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    except FileNotFoundError:
        raise VendorError(
            f"The simulator is built on first use and needs `{command[0]}`, which is not installed. "
            "Install a C compiler with binutils (Debian: apt install gcc), or name a compiler in CC."
        ) from None
    if result.returncode:
        raise VendorError(f"Building the simulator failed in `{command[0]}`:\n{result.stderr}")
    return result.stdout
