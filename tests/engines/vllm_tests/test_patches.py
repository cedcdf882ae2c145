"""Each patch is needed: without it the start fails, or the model leaves the kernels.

The scheduler's, Pangu's and the vision patch have such a test beside their other ones.
"""

import subprocess
import sys
import textwrap

import pytest

from tests.engines.harness.checks import situations
from tests.engines.harness.running.processes import TIMEOUT, EngineError
from tests.engines.vllm_tests import in_engine
from tests.engines.vllm_tests.starts import IN_PROCESS, since, small

pytestmark = [pytest.mark.long, pytest.mark.vendor("cpu")]


def without(target, patch, family="llama"):
    return target.offline(
        small(target, family, environment=IN_PROCESS | {"DLPATCH_DISABLE": f"vllm.{patch}"})
    )


def run(target, script, folder=None, **environment):
    """The exit code and output of a user's script."""
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(script)],
        env=target.environment(**environment),
        cwd=folder,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=TIMEOUT,
    )
    return done.returncode, done.stdout


@pytest.mark.parametrize(
    ("patch", "family", "error"),
    [
        pytest.param("empty_device_cache", "llama", "Cannot access accelerator", marks=since("0.32")),
        ("latent_prefill", "deepseek_v2", "(?i)flash.?att"),
        ("quantised_checkpoints", "modelslim", "weight_offset|weight_scale"),
    ],
)
def test_the_start_fails_without(target, patch, family, error):
    with pytest.raises(EngineError, match=error), without(target, patch, family):
        pass


@since("0.35")
def test_llama_misses_kernels_without_native_dense_models(target):
    with without(target, "native_dense_models") as engine:
        situations.batched(engine)
        assert engine.run(in_engine.model_class) == "TransformersForCausalLM"
        assert {"linear", "paged_attention"} <= engine.observed.ops()
        assert "rotary" not in engine.observed.ops()


@pytest.mark.parametrize(
    ("patch", "script"),
    [
        ("platform", "from vllm.platforms import current_platform as it; assert it.is_out_of_tree()"),
        ("empty_pinned_cache", "import vllm, torch; torch.accelerator.empty_host_cache()"),
        (
            "quiet_optional_modules",
            "import vllm.utils.import_utils as it; assert not it.has_triton_kernels()",
        ),
    ],
)
def test_a_script_fails_without(target, patch, script):
    assert run(target, f"import dlpatch; {script}")[0] == 0
    assert run(target, f"import dlpatch; {script}", DLPATCH_DISABLE=f"vllm.{patch}")[0] == 1


def test_dlpatch_may_come_after_vllm_has_chosen_its_platform(target):
    script = f"""
        import vllm.platforms
        assert vllm.platforms.current_platform.is_unspecified()
        import dlpatch
        llm = vllm.LLM({small(target, "llama").model!r}, max_model_len=64)
        print(len(llm.generate("a b", vllm.SamplingParams(max_tokens=5))[0].outputs[0].token_ids), "tokens")
    """
    assert "5 tokens" in run(target, script)[1]
    assert (
        "Device string must not be empty"
        in run(target, script, DLPATCH_DISABLE="vllm.adopt_early_platform")[1]
    )


def test_vllm_is_untouched_unless_dlpatch_is_asked_for(target):
    script = """
        import sys, vllm.platforms
        assert vllm.platforms.current_platform.is_unspecified() and "dlpatch" not in sys.modules
    """
    assert run(target, script)[0] == 0


def test_a_rival_layers_plugins_are_not_run(target, tmp_path):
    (tmp_path / "rival.py").write_text("def register():\n    print('the rival patches vLLM')\n")
    (metadata := tmp_path / "rival-1.dist-info").mkdir()
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: rival\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text("[vllm.general_plugins]\nrival = rival:register\n")
    script = """
        import dlpatch, vllm.plugins
        from dlpatch.vendors import active
        type(active.context().vendor).rivals = {"vllm": ("rival",)}
        vllm.plugins.load_general_plugins()
        print("loaded")
    """
    _, output = run(target, script, tmp_path)
    assert "loaded" in output and "the rival patches" not in output
    assert "the rival patches" in run(target, script, tmp_path, DLPATCH_DISABLE="vllm.skip_rival_plugins")[1]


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
    code, output = run(target, script, tmp_path)
    assert code == 0, output
