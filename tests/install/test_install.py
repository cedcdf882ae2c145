"""`dlpatch install` works with real pip and uv, from an index of empty wheels on loopback."""

import shutil
import venv
from importlib import metadata

import pytest
from packaging.requirements import Requirement

from dlpatch.base.toml import read_toml
from dlpatch.releases.catalogue import load_matrix
from dlpatch.vendors import registry
from tests.support.processes import ROOT, run
from tests.support.workshop import metadata_files, write_files, write_wheel

pytestmark = pytest.mark.build

MATRIX = load_matrix()
NEWEST = MATRIX.engines["lmdeploy"].newest
TORCH = MATRIX.default_torch
VENDORS = [registry.load(name) for name in registry.BUILT_IN]
NEEDS_CUDA = next(vendor.name for vendor in VENDORS if vendor.requirements.torch_build == "cuda")
UV = shutil.which("uv")


def distributions(requirements, extras=("",)):
    """Yields the installed distributions that the requirements need, directly or not."""
    for wanted in map(Requirement, requirements):
        if not wanted.marker or any(wanted.marker.evaluate({"extra": extra}) for extra in extras):
            yield (distribution := metadata.distribution(wanted.name))
            yield from distributions(distribution.requires or [], ("", *wanted.extras))


@pytest.fixture(scope="module")
def own_requirements(tmp_path_factory):
    """Returns a folder with links to the requirements of dlpatch."""
    folder = tmp_path_factory.mktemp("requirements")
    needed = distributions(read_toml(ROOT / "pyproject.toml")["project"]["dependencies"])
    targets = {file.parts[0]: each.locate_file(file.parts[0]) for each in needed for file in each.files}
    for name in targets.keys() - {"..", "__pycache__"}:
        (folder / name).symlink_to(targets[name])
    return folder


@pytest.fixture
def python(shop, server, own_requirements):
    """Makes a bare environment that sees only dlpatch and its requirements, and an index for lmdeploy."""
    venv.create(shop.root / "env", symlinks=True)
    (shop.root / "site").symlink_to(own_requirements)
    server.html = True
    cuda = ["triton", "torch==9.0"]
    write_wheel(shop.wheels, "lmdeploy", NEWEST, {"lmdeploy/__init__.py": ""}, [*cuda, "xgrammar<2"])
    for version in (TORCH, f"{TORCH}+cpu", "9.0"):
        write_wheel(shop.wheels, "torch", version, {"torch.py": ""})
    for needs in (n for n in MATRIX.needs if n.applies("lmdeploy", NEWEST, TORCH)):
        for text in (*needs.packages, *needs.without_dependencies, *needs.beside_torch):
            wanted = Requirement(text.format(torch=TORCH, torchvision=f"0.{int(TORCH.split('.')[1]) + 15}"))
            bounds = [s.version.removesuffix(".*") for s in wanted.specifier if s.operator in ("==", ">=")]
            requires = ["torch"] if text in needs.packages else cuda
            write_wheel(shop.wheels, wanted.name, next(iter(bounds), "1"), {}, requires)
    write_wheel(shop.wheels, "xgrammar", "2", {})
    return shop.root / "env/bin/python"


def install(shop, python, *arguments, **variables):
    return shop.dlpatch("install", *arguments, interpreter=python, **variables)


def installed(python):
    return dict(
        info.stem.lower().split("-") for info in python.parents[1].glob("lib/*/site-packages/*.dist-info")
    )


def with_torch(python, version):
    write_files(next(python.parents[1].glob("lib/*/site-packages")), metadata_files("torch", version))


def tool(shop, python, name):
    """Returns the variables under which this environment has only that installer."""
    if name == "pip":
        run(python, "-m", "ensurepip", **shop.env)
        return {"PATH": ""}
    assert UV, "these tests need uv on PATH"
    return {"PATH": "", "UV": UV, "UV_CACHE_DIR": str(shop.root / "uv")}


@pytest.mark.parametrize("name", ["pip", "uv"])
def test_it_installs_the_engine_beside_a_cpu_torch(shop, python, name):
    done = install(shop, python, " LMDeploy", **tool(shop, python, name))
    assert done.returncode == 0, done.stderr
    found = installed(python)
    assert (found["lmdeploy"], found["torch"], found["xgrammar"]) == (NEWEST, f"{TORCH}+cpu", "1")
    assert "transformers" in found
    assert "[2/2]" in done.stderr
    assert found["torchvision"].endswith("+portable"), "the index has only a CUDA build"
    assert list(python.parents[1].glob("lib/*/site-packages/lmdeploy/__pycache__/*.pyc"))


def test_a_cpu_build_of_torchvision_is_preferred(shop, python):
    version = next(shop.wheels.glob("torchvision-*")).name.split("-")[1]
    write_wheel(shop.wheels, "torchvision", f"{version}+cpu", {})
    done = install(shop, python, "lmdeploy", **tool(shop, python, "uv"))
    assert installed(python)["torchvision"] == f"{version}+cpu"
    assert "only its Python files" not in done.stderr


def test_after_a_failure_what_was_built_for_the_old_torch_is_still_replaced(shop, python):
    with_torch(python, "2.1.0+cpu")
    site = next(python.parents[1].glob("lib/*/site-packages"))
    files = metadata_files("torchvision", "0.16.0+cpu")
    write_files(site, files | {list(files)[-1]: "".join(f"{name},,\n" for name in files)})
    variables, needed = tool(shop, python, "uv"), next(shop.wheels.glob("xgrammar-1-*"))
    needed.rename(shop.root / "away")
    assert install(shop, python, "lmdeploy", "--torch", TORCH, **variables).returncode == 2
    (shop.root / "away").rename(needed)
    variables["UV_CACHE_DIR"] += "-again"
    done = install(shop, python, "lmdeploy", "--torch", TORCH, **variables)
    assert done.returncode == 0, done.stderr
    assert not installed(python)["torchvision"].startswith("0.16")


def test_a_package_that_an_interruption_left_in_part_is_installed_again(shop, python):
    variables = tool(shop, python, "uv")
    site = next(python.parents[1].glob("lib/*/site-packages"))
    (site / ".dlpatch-installing").touch()
    write_files(site, metadata_files("lmdeploy", NEWEST))
    done = install(shop, python, "lmdeploy", **variables)
    assert done.returncode == 0 and "An interrupted install left a part of lmdeploy" in done.stderr
    assert (site / "lmdeploy/__init__.py").exists() and not (site / ".dlpatch-installing").exists()


def test_a_vendors_torch_may_have_dots_in_its_local_version(shop, python):
    done = install(shop, python, "lmdeploy", "--torch", "2.10.0+metax3.8.0.7", "--dry-run")
    assert "torch==2.10.0+metax3.8.0.7" in done.stdout.splitlines(), done.stderr


def test_a_torch_that_is_there_is_kept_with_a_warning_if_untried(shop, python):
    with_torch(python, "2.1.0+own")
    write_wheel(shop.wheels, "torchvision", "0.16.0", {})
    done = install(shop, python, "lmdeploy", **tool(shop, python, "uv"))
    assert installed(python)["torchvision"].partition("+")[0] == "0.16.0"
    assert (done.returncode, installed(python)["torch"]) == (0, "2.1.0+own"), done.stderr
    assert f"has not been tried with torch 2.1.0+own. If it fails, use torch {TORCH}" in done.stderr


def test_a_torch_that_the_vendor_cannot_use_is_refused_by_name(shop, python):
    vendor = next(vendor for vendor in VENDORS if vendor.requirements.torch)
    with_torch(python, "2.1.0+cpu")
    done = install(shop, python, "lmdeploy", "--vendor", vendor.name, "--dry-run")
    assert done.returncode == 2
    assert f"needs torch{vendor.requirements.torch}, and not 2.1.0+cpu" in done.stderr


def test_a_host_without_a_wheel_gets_the_python_files(shop, python):
    next(shop.wheels.glob("lmdeploy-*")).unlink()
    files = {"lmdeploy/__init__.py": "", "lmdeploy/data.json": "{}", "lmdeploy/lib/_turbomind.so": b"\x7fELF"}
    write_wheel(shop.wheels, "lmdeploy", NEWEST, files, tag="cp311-cp311-manylinux2014_s390x")
    done = install(shop, python, "lmdeploy", **tool(shop, python, "uv"))
    assert done.returncode == 0, done.stderr
    package = next(python.parents[1].glob("lib/*/site-packages/lmdeploy"))
    assert sorted(path.name for path in package.iterdir()) == ["__init__.py", "__pycache__", "data.json"]


def test_a_failure_leaves_no_engine(shop, python):
    next(shop.wheels.glob("transformers-*")).unlink()
    done = install(shop, python, "lmdeploy", **tool(shop, python, "uv"))
    assert (done.returncode, installed(python)) == (2, {})
    assert "was not installed" in done.stderr.splitlines()[-1]


def test_a_dry_run_prints_the_requirements_of_the_vendor(shop, python):
    vendor = next(vendor for vendor in VENDORS if vendor.requirements.beside_torch)
    own = {text.format(torch=TORCH) for text in vendor.requirements.beside_torch}
    lines = install(
        shop, python, "lmdeploy", "--vendor", vendor.name.title(), "--dry-run"
    ).stdout.splitlines()
    assert {f"torch=={TORCH}+cpu", *own, "xgrammar<2", f"lmdeploy=={NEWEST}"} <= set(lines)
    assert own.isdisjoint(install(shop, python, "lmdeploy", "--dry-run").stdout.splitlines())
    assert installed(python) == {}


@pytest.mark.parametrize("name", ["pip", "uv"])
def test_a_vendor_that_needs_a_cuda_build_gets_one_although_the_index_has_a_cpu_build(shop, python, name):
    done = install(shop, python, "lmdeploy", "--vendor", NEEDS_CUDA, **tool(shop, python, name))
    assert done.returncode == 0, done.stderr
    assert installed(python)["torch"] == TORCH and "+" not in installed(python)["torchvision"]


def test_such_a_vendor_replaces_a_cpu_build_only_when_asked(shop, python):
    with_torch(python, f"{TORCH}+cpu")
    write_wheel(shop.wheels, "torch", f"{TORCH}+cu130", {"torch.py": ""})
    arguments = "lmdeploy", "--vendor", NEEDS_CUDA, "--dry-run"
    refused = install(shop, python, *arguments)
    assert (
        refused.returncode == 2 and f"is a CPU build. To install one, give --torch {TORCH}." in refused.stderr
    )
    assert f"torch=={TORCH}+cu130" in install(shop, python, *arguments, "--torch", TORCH).stdout.splitlines()


def test_a_newer_release_takes_the_newest_requirements(shop, python):
    write_wheel(shop.wheels, "lmdeploy", "99.0", {"lmdeploy/__init__.py": ""}, ["xgrammar<2"])
    known, newer = (
        install(shop, python, f"lmdeploy=={version}", "--dry-run") for version in (NEWEST, "99.0")
    )
    assert newer.stdout == known.stdout.replace(NEWEST, "99.0")
    assert "newer than the newest supported release" in newer.stderr


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["tgi"], "one of: lmdeploy, vllm, sglang"),
        (["lmdeploy>=0.12"], "ENGINE[==VERSION]"),
        (["lmdeploy=="], NEWEST),
        (["lmdeploy==0.1.0"], NEWEST),
        (["lmdeploy==99"], NEWEST),
        (["lmdeploy", "--vendor", "nvidia"], ", ".join(registry.BUILT_IN)),
        (["lmdeploy", "--vendor", "none"], ", ".join(registry.BUILT_IN)),
        (["lmdeploy", "--torch", "new"], TORCH),
        (["vllm"], "no wheel of 'vllm'"),
        (["lmdeploy"], "neither pip nor uv"),
    ],
)
def test_what_cannot_be_installed_gets_one_line(shop, python, arguments, words):
    done = install(shop, python, *arguments, PATH="", UV="")
    assert (done.returncode, done.stderr.count("\n")) == (2, 1), done.stderr
    assert words in done.stderr
