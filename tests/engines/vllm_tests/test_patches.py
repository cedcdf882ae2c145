"""The patches whose effect shows only in a new process. Each is needed, for the reason that it gives.

Most others are tested in `test_in_process.py`. Pangu's and the vision patch have files of their own.
"""

import re
import textwrap

import pytest

from tests.engines.harness.running.processes import TIMEOUT
from tests.engines.harness.running.torchvision import official_torchvision
from tests.engines.vllm_tests.starts import small
from tests.support.processes import python

pytestmark = [pytest.mark.long, pytest.mark.on_host]


def run(target, script, folder=None, code=0, **environment):
    """Runs a user's script, checks its exit code, and returns all that it printed."""
    variables = target.environment(**environment)
    done = python("-c", textwrap.dedent(script), code=code, cwd=folder, timeout=TIMEOUT, **variables)
    return done.stdout + done.stderr


def test_vllm_logs_an_error_about_triton_without_quiet_optional_modules(target):
    script = "import dlpatch, vllm.model_executor.layers.fused_moe.config"
    # The first shows only where Triton is not installed.
    error = re.compile("Failed to import Triton kernels|is installed but failed to import")
    assert not error.search(run(target, script))
    assert error.search(run(target, script, DLPATCH_DISABLE="vllm.quiet_optional_modules"))


def test_torchvision_does_not_import_without_its_schemas(target):
    script = "import dlpatch, vllm.envs, torchvision"
    with official_torchvision() as folder:
        run(target, script, folder)
        output = run(target, script, folder, code=1, DLPATCH_DISABLE="vllm.torchvision_schemas")
    assert "torchvision::nms" in output


def test_the_plain_command_works_beside_the_torchvision_that_install_brings(target):
    assert "vllm" in run(target, "import sys, vllm, torchvision.transforms.v2; print(vllm.__name__)")


def test_dlpatch_may_come_after_vllm_has_chosen_its_platform(target):
    script = f"""
        import vllm.platforms
        assert vllm.platforms.current_platform.is_unspecified()
        import dlpatch
        llm = vllm.LLM({small(target, "llama").model!r}, max_model_len=64)
        print(len(llm.generate("a b", vllm.SamplingParams(max_tokens=5))[0].outputs[0].token_ids), "tokens")
    """
    assert "5 tokens" in run(target, script)
    output = run(target, script, code=1, DLPATCH_DISABLE="vllm.adopt_early_platform")
    assert "Device string must not be empty" in output


def test_vllm_is_untouched_unless_dlpatch_is_asked_for(target):
    script = """
        import sys, vllm.platforms
        assert vllm.platforms.current_platform.is_unspecified() and "dlpatch" not in sys.modules
    """
    run(target, script)


def test_a_rival_layers_plugins_are_not_run(target, tmp_path):
    (tmp_path / "rival.py").write_text("def register():\n    print('the rival patches vLLM')\n")
    (metadata := tmp_path / "rival-1.dist-info").mkdir()
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: rival\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text("[vllm.general_plugins]\nrival = rival:register\n")
    script = """
        import dlpatch, vllm.plugins
        from dlpatch.engines.shared import active
        type(active.context().vendor).rivals = {"vllm": ("rival",)}
        vllm.plugins.load_general_plugins()
        print("loaded")
    """
    output = run(target, script, tmp_path)
    assert "loaded" in output and "the rival patches" not in output
    assert "the rival patches" in run(target, script, tmp_path, DLPATCH_DISABLE="vllm.skip_rival_plugins")


def test_a_model_override_is_lazy_and_undone_by_revert(target, tmp_path):
    (tmp_path / "acme_models.py").write_text("raise SystemExit('it was imported too soon')")
    (tmp_path / "overrides.py").write_text(
        "import dlpatch\n"
        "pack = dlpatch.Pack('acme', engine='vllm')\n"
        "pack.model('Qwen3ForCausalLM', 'acme_models:Qwen3', reason='A test.')\n"
    )
    script = """
        import dlpatch, overrides
        from vllm import ModelRegistry
        assert ModelRegistry.models["Qwen3ForCausalLM"].module_name == "acme_models"
        dlpatch.revert()
        assert ModelRegistry.models["Qwen3ForCausalLM"].module_name.startswith("vllm.")
        assert "PanguProMoEForCausalLM" not in ModelRegistry.models
    """
    run(target, script, tmp_path)
