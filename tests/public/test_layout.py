"""The rules of the source tree that import-linter's contracts in pyproject.toml cannot state."""

import os
import re
import shutil
import sysconfig
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

import grimp
import pytest

from dlpatch.vendors import registry
from tests.support.processes import ROOT, run

MAX_FILES = 15
# The built-in vendors, the documented modules, and SGLang's options. This folder pins documented names too.
LISTS_OF_VENDORS = {
    "dlpatch/vendors/registry.py",
    "dlpatch/engines/sglang/arguments.py",
    "tools/api_changes.py",
}
# vllm-ascend's value of `--quantization` for ModelSlim's format. Its line must say so.
MODELSLIM_OPTION = re.compile(r"(?im)^(?=.*(quantization|modelslim)).*\bascend\b.*$")
EXEMPT = ("tests/public/fixtures",)
ADAPTERS = sorted(pack.parent.name for pack in ROOT.glob("dlpatch/engines/*/pack.py"))
# An adapter also has `patches/sampling.py` if the engine's sampler needs patches.
ADAPTER_FILES = """
    pack.py support.py options.py compat.py platform.py offline.py
    patches/device.py patches/models.py patches/scheduling.py patches/startup.py
    fixes/__init__.py layers/attention.py layers/binding.py layers/linear.py layers/moe.py
    runner/batch.py runner/graphs.py
"""


def folders(*tops):
    """Yields each folder with the names of its files, leaving out what building and testing leave behind."""
    for top in tops:
        for folder, subfolders, names in os.walk(ROOT / top):
            subfolders[:] = [name for name in subfolders if not name.startswith((".", "__pycache__"))]
            files = [name for name in names if not name.startswith(".") and ".so" not in Path(name).suffixes]
            yield Path(folder).relative_to(ROOT), files


def test_no_files_import_each_other_in_a_circle():
    graph = grimp.build_graph("dlpatch", "_dlpatch_entry", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert "dlpatch.engines.shared.active" in imports
    try:
        TopologicalSorter(imports).prepare()
    except CycleError as error:
        pytest.fail(" imports ".join(reversed(error.args[1])))


def test_every_folder_with_python_is_a_package():
    """import-linter silently skips a folder without `__init__.py`, and all that lies below it."""
    with_python = [folder for folder, files in folders("dlpatch") if any(f.endswith(".py") for f in files)]
    needed = {parent for folder in with_python for parent in (folder, *folder.parents[:-1])}
    assert [folder for folder in needed if not (ROOT / folder / "__init__.py").exists()] == []


def test_no_folder_is_crowded():
    crowded = {
        str(folder): len(files)
        for folder, files in folders("dlpatch", "tests", "tools")
        if len(files) > MAX_FILES and not folder.as_posix().startswith(EXEMPT)
    }
    assert crowded == {}


@pytest.mark.parametrize("engine", ADAPTERS)
def test_the_adapters_have_one_shape(engine):
    assert {"lmdeploy", "sglang", "vllm"} <= set(ADAPTERS)
    expected = [*ADAPTER_FILES.split(), f"{engine}.lock"]
    assert [name for name in expected if not (ROOT / "dlpatch/engines" / engine / name).is_file()] == []


def test_only_a_vendors_folder_names_it():
    """The names of torch's own devices, cpu and cuda, count only where they are compared with a vendor."""
    vendors = [registry.load(name) for name in registry.BUILT_IN]
    words = {word for vendor in vendors for word in (vendor.name, vendor.device_type, *vendor.libraries)}
    words -= {"cpu", "cuda", "flash_attn"}
    naming = re.compile(
        rf"(?<![a-z])({'|'.join(words)})(?![a-z])|(target\.|context\.)vendor(\.name)? ([=!]=|in|not in) ",
        re.IGNORECASE,
    )
    found = {}
    for folder, files in folders("dlpatch", "_dlpatch_entry", "tests", "tools"):
        if set(folder.parts).isdisjoint(registry.BUILT_IN) and folder.parts[:2] != ("tests", "public"):
            for path in (folder / name for name in files if name.endswith(".py")):
                if match := naming.search(
                    MODELSLIM_OPTION.sub("", (ROOT / path).read_text(encoding="utf-8"))
                ):
                    found[path.as_posix()] = match.group()
    assert found.keys() == LISTS_OF_VENDORS, found


def test_the_linter_finds_planted_imports(tmp_path):
    shutil.copytree(
        ROOT / "dlpatch", tmp_path / "dlpatch", ignore=shutil.ignore_patterns("__pycache__", "*.so")
    )
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    planted = {
        "dlpatch.engines.shared.sampling": "torch_npu",
        "dlpatch.engines.shared.models": "dlpatch.vendors.ascend.chips",
        "dlpatch.base.toml": "dlpatch.packs.patch",
        "dlpatch.drift.render": "dlpatch.patching.closures",
    }
    for module, imported in planted.items():
        with open(tmp_path / f"{module.replace('.', '/')}.py", "a", encoding="utf-8") as file:
            file.write(f"\ndef planted():\n    import {imported}\n")
    (tmp_path / "dlpatch/homeless.py").touch()

    linter = Path(sysconfig.get_path("scripts"), "lint-imports")
    output = " ".join(run(linter, "--no-cache", cwd=tmp_path, code=1).stdout.split())
    assert set(planted.items()) <= set(re.findall(r"([\w.]+) -> ([\w.]+)", output))
    assert "dlpatch.homeless" in output
