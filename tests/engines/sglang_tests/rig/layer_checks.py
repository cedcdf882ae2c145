"""The checks of `patch_checks.py` for the patches that size and lay out the caches."""

from tests.engines.sglang_tests.rig.patch_checks import _resolved, _runner, fails_with
from tests.engines.survey.models import tiny_checkpoint


@fails_with("the pool has another size than the caches")
def planned_tokens(scheduler):
    runner = _runner(scheduler)
    tokens = runner.kv_cache_configurator.config_from_budget(1 << 16).max_total_num_tokens
    assert tokens == vars(runner.model_config)["dlpatch_caches"].sizes[0], (
        "the pool has another size than the caches"
    )


@fails_with("the page size is 64")
def keep_page_size(scheduler):
    from sglang.srt.arg_groups.model_override_base import resolved_view

    model = tiny_checkpoint("Qwen4ExpForConditionalGeneration").folder
    size = resolved_view(_resolved(model, page_size=128, disable_multimodal=True)).page_size
    assert size == 128, f"the page size is {size}"
