"""Building and loading the native library, and doing without it."""

import ctypes.util
import shutil
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest

from dlpatch.errors import ConfigurationError
from dlpatch.vendors.cpu import compiler, library, vendor
from tests.support import processes

HERE = Path(__file__).parent
ROOT = processes.ROOT


def python(*arguments, cwd=ROOT, **variables):
    return processes.python(*arguments, cwd=cwd, timeout=3000, **variables).stdout


def c_files(folder):
    return {path.relative_to(folder) for path in folder.rglob("*.[ch]")}


def test_the_library_is_that_of_the_sources():
    before = library.PATH.stat().st_mtime_ns
    compiler.build(library.PATH)
    assert library.PATH.stat().st_mtime_ns == before, "it was stale and is rebuilt now: run the tests again"


def test_the_library_links_neither_torch_nor_python_nor_openmp():
    content = library.PATH.read_bytes()
    assert not [
        name for name in (b"libtorch", b"libc10", b"PyObject", b"libgomp", b"libomp") if name in content
    ]


def test_choosing_the_vendor_loads_no_torch():
    script = """if True:
        import sys
        from dlpatch.vendors.cpu import vendor
        vendor.detect(), vendor.check(), vendor.facts(), list(vendor.caveats()), vendor.limits()
        print("torch" in sys.modules)
    """
    assert python("-c", script) == "False\n"


def test_kernels_run_on_torchs_threads_and_survive_a_fork():
    script = """if True:
        import os, signal, torch
        from dlpatch.vendors.cpu import launch, vendor
        vendor.check()
        torch.set_num_threads(3)
        x, output = torch.ones(256, 256), torch.empty(256, 256)

        def threads_after(work):
            work()
            return len(os.listdir("/proc/self/task"))

        def multiply():
            launch.Kernel("linear").run(x=x, output=output, weight=x)

        shared = threads_after(x.exp) == threads_after(multiply)
        if os.fork() == 0:
            signal.alarm(120)
            os._exit(threads_after(multiply))
        print(shared, os.waitstatus_to_exitcode(os.wait()[1]))
    """
    assert python("-c", script) == "True 3\n"


@pytest.mark.build
def test_without_a_compiler_the_install_succeeds_and_status_says_so(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    for name in ("dlpatch", "_dlpatch_entry"):
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("*.so", "__pycache__"))
    for name in ("setup.py", "pyproject.toml", "MANIFEST.in", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    native = compiler.SOURCES.relative_to(ROOT)
    earlier = source / f"build/lib.{sysconfig.get_platform()}-{sys.implementation.cache_tag}" / native
    earlier.mkdir(parents=True)
    (earlier / "removed.h").touch()
    python(
        "-c",
        "from setuptools.build_meta import build_wheel; build_wheel('dist')",
        cwd=source,
        CC="no-such-cc",
    )
    zipfile.ZipFile(next(source.glob("dist/*.whl"))).extractall(site)
    status = " ".join(python("-m", "dlpatch", "status", cwd=site, DLPATCH_VENDOR="cpu").split())
    assert c_files(site / native) == c_files(compiler.SOURCES)
    assert "reference" in status
    assert "install a C compiler" in status


def test_a_damaged_library_gives_the_reference(tmp_path, monkeypatch, choose_isa):
    monkeypatch.setattr(library, "PATH", tmp_path / "_kernels.so")
    library.PATH.write_text("not a library")
    choose_isa("")
    assert (list(vendor.kernels()), vendor.limits().captures_graphs) == ([], False)
    assert "do not load" in next(iter(vendor.caveats()))


def test_a_library_of_other_sources_gives_the_reference(tmp_path, monkeypatch, choose_isa):
    monkeypatch.setattr(compiler, "SOURCES", shutil.copytree(compiler.SOURCES, tmp_path / "native"))
    choose_isa("")
    assert list(vendor.caveats()) == []
    with (compiler.SOURCES / "runtime/op_table.h").open("a") as table:
        table.write("\n")
    choose_isa("")
    assert list(vendor.kernels()) == []
    assert "built from other sources" in next(iter(vendor.caveats()))


@pytest.mark.parametrize(("machine", "isa"), [("x86_64", "none"), ("aarch64", "portable")])
def test_without_avx2(machine, isa, monkeypatch, choose_isa):
    monkeypatch.setattr(library, "runnable_isas", lambda _: ["portable"])
    monkeypatch.setattr(library.platform, "machine", lambda: machine)
    choose_isa("")
    assert vendor.facts() == {"isa": isa}
    assert any("no AVX2" in caveat for caveat in vendor.caveats()) == (isa == "none")


def test_the_fastest_instruction_set_is_the_default(isas, choose_isa):
    choose_isa(" ")
    assert vendor.facts() == {"isa": isas[-1]}
    choose_isa(" Portable ")
    assert vendor.facts() == {"isa": "portable"}


def test_an_unknown_instruction_set_lists_the_choices(choose_isa):
    choose_isa("sse")
    with pytest.raises(
        ConfigurationError, match=r"DLPATCH_CPU_ISA is sse, but there is no such .* choose from: portable"
    ):
        vendor.check()


@pytest.mark.long
@pytest.mark.build
def test_every_path_is_clean_under_address_sanitizer(tmp_path):
    runtimes = [
        processes.run("gcc", f"-print-file-name={name}").stdout.strip()
        for name in ("libasan.so", "libstdc++.so")  # the second, so that torch's exceptions are intercepted
    ]
    assert ctypes.util.find_library("asan"), "this test needs gcc's libasan"
    compiler.build(tmp_path / "_kernels.so", ["-O1", "-g1", "-fsanitize=address"])
    python(
        *("-m", "pytest", "-q", "-x", "--capture=sys", "-m", "not long"),
        *(
            HERE / f"test_{name}.py"
            for name in ("kernels", "quantised", "recurrent", "attention", "boundary", "graph")
        ),
        DLPATCH_TEST_CPU_LIBRARY=str(tmp_path / "_kernels.so"),
        LD_PRELOAD=" ".join(runtimes),
        ASAN_OPTIONS="detect_leaks=0",
    )
