"""An installed engine is judged by its seams, whatever its version string says."""

import ast
import importlib.util
import os
import shutil
from importlib.metadata import version
from pathlib import Path

import pytest

from tests.engines.harness.checks import situations
from tests.engines.harness.models import checkpoint
from tests.engines.harness.protocol import Options
from tests.engines.harness.running.processes import EngineError

pytestmark = [pytest.mark.engine("lmdeploy"), pytest.mark.on_host]

SEAM = "lmdeploy.utils:get_max_batch_size"


def with_fork(target, folder, stated_version):
    """Returns options under which the folder comes before the installed engine."""
    info = folder / f"lmdeploy-{stated_version}.dist-info"
    info.mkdir()
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: lmdeploy\nVersion: {stated_version}\n")
    path = os.pathsep.join([str(folder), target.environment()["PYTHONPATH"]])
    return Options(checkpoint("llama"), environment={"PYTHONPATH": path})


def test_another_version_string_with_the_same_code_runs(target, tmp_path):
    stated = f"{version('lmdeploy')}.post7"
    with target.offline(with_fork(target, tmp_path, stated)) as engine:
        situations.alone(engine)
        assert engine.child.output().count(f"lmdeploy {stated} runs untested") == 1


def test_one_changed_seam_is_refused_by_name_before_a_model_loads(target, tmp_path):
    package = Path(importlib.util.find_spec("lmdeploy").origin).parent
    shutil.copytree(package, tmp_path / "lmdeploy", copy_function=os.symlink)
    tree = ast.parse((package / "utils.py").read_bytes())
    (function,) = [node for node in tree.body if getattr(node, "name", None) == SEAM.partition(":")[2]]
    function.args.args.insert(0, ast.arg("inserted"))
    (tmp_path / "lmdeploy/utils.py").unlink()
    (tmp_path / "lmdeploy/utils.py").write_text(ast.unparse(tree), encoding="utf-8")
    (tmp_path / "lmdeploy/__init__.py").unlink()
    (tmp_path / "lmdeploy/__init__.py").write_text("raise SystemExit('the engine began to run')")
    options = with_fork(target, tmp_path, version("lmdeploy"))
    with pytest.raises(EngineError, match=f"{SEAM}: signature"), target.offline(options):
        pass
