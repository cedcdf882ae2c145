"""Each patch has a scenario that comes about with it, and fails without it."""

from contextlib import suppress

import pytest

from tests.engines.harness.checks import sampling
from tests.engines.harness.models import checkpoint
from tests.engines.harness.protocol import Options, Sampling
from tests.engines.harness.running.processes import EngineError
from tests.engines.harness.text import random_prompt
from tests.engines.lmdeploy_tests.child import scenario_runner
from tests.engines.lmdeploy_tests.driver import before
from tests.engines.lmdeploy_tests.test_ray import RAY_PATCHES

pytestmark = pytest.mark.vendor("cpu")

SCENARIOS = {
    **dict.fromkeys(
        (
            *("select_backend", "select_builder_backend", "contiguous_caches", "redirect_cuda"),
            *("inputs_to_device", "device_memory", "weights_on_device", "cache_on_device"),
            *("warm_up_one_sequence", "accept_vendor", "check_vendor_device", "default_batch_size"),
        ),
        "generates",
    ),
    "eager_rotary_angles": "compiles_nothing",
    "no_flash_mla": "deepseek_generates",
    "route_within_groups": "deepseek_generates",
    "keep_block_size": "a_latent_cache_keeps_its_block_size",
    "choose_pytorch_engine": "turbomind_is_not_tried",
    "offer_vendor": "command_line_takes_vendor_and_float32",
    "offer_float32": "command_line_takes_vendor_and_float32",
    "bfloat16_from_limits": "bfloat16_is_kept",
    "leave_dlinfer_out": "dlinfer_is_not_needed",
    "float32_images": "images_may_be_float32",
    "torchvision_schemas": "torchvision_imports",
    "fit_options": "options_are_refused_by_name",
    "refuse_awq_variants": "awq_variants_are_refused_by_name",
    "check_request_tokens": "bad_tokens_leave_the_engine_running",
    "check_engine_tokens": "bad_tokens_leave_the_engine_running",
    "top_k_within_vocabulary": "top_k_may_exceed_the_vocabulary",
    "penalise_newest_token": "the_newest_token_is_penalised",
    "answer_between_steps": "an_answer_comes_in_parts",
    "keep_window_blocks": "blocks_reserved_ahead_leave_the_window_whole",
    "release_loading_threads": "the_loading_thread_keeps_no_helpers",
    "receive_off_the_loop": "a_rank_keeps_running_at_the_barrier",
    "finish_handshake": "the_engine_process_survives_its_handshake",
    "fast_greedy_sampling": "greedy_sampling_avoids_torchs_argmax",
    "vision_activation": "the_vision_tower_takes_the_configs_activation",
}
OF_DISAGGREGATION = {
    "tcp_connection": "a_prefill_is_held_for_a_limited_time",
    "hold_prefilled_cache": "a_prefill_is_held_for_a_limited_time",
    "advance_prefill_chunks": "a_prefill_node_finishes_a_long_prompt",
    "drop_link_at_once": "a_node_drops_its_link",
    "fetch_caches": "a_failed_transfer_prefills_on_the_decode_node",
    "finish_steps_before_transfer": "a_transfer_waits_for_the_steps_already_sent",
    "prefill_after_transfer": "a_failed_transfer_prefills_on_the_decode_node",
    "clear_migration_event": "a_failed_transfer_prefills_on_the_decode_node",
    **dict.fromkeys(("note_session", "chat_session_id", "completion_session_id"), "ids_name_the_session"),
    "offer_tcp": "the_proxy_offers_tcp",
    "report_node_errors": "a_dead_node_is_an_error",
    "report_stream_errors": "a_dead_node_is_an_error_in_a_stream",
    "one_handshake_at_a_time": "failed_handshakes_all_end",
    "forget_links": "a_prefill_node_takes_its_links_with_it",
}
SCENARIOS = {patch: f"scenarios.{name}" for patch, name in SCENARIOS.items()} | {
    patch: f"disaggregation_scenarios.{name}" for patch, name in OF_DISAGGREGATION.items()
}
# The endpoint and option whose check in the shared suite needs the patch.
SERVED = {
    "apply_penalties": ("chat", "presence_penalty"),
    "send_logit_bias": ("chat", "logit_bias"),
    "refuse_ignored_fields": ("completions", "n"),
    "refuse_several_samples": ("chat", "n"),
    "refuse_ignored_fields_and_penalties": ("chat", "frequency_penalty"),
}
IN_OTHER_FILES = {
    *("start_rank", "stop_with_lost_rank", "exit_with_server"),  # test_ranks.py
    *("leave_control_c_to_server", "end_cancelled_session"),  # below
    "answer_with_openai_errors",  # test_disaggregation.py
    "stop_with_lost_engine",  # ../test_two_ranks.py, on the releases that need it
    *RAY_PATCHES,
}
ONLY_SOME_RELEASES = {
    "scenarios.images_may_be_float32": "0.14",
    "disaggregation_scenarios.ids_name_the_session": "0.15",
}


@pytest.fixture(scope="module")
def child(target):
    with scenario_runner(target) as child:
        yield child


@pytest.fixture(scope="module")
def in_force(child):
    ids = child.call("run", "scenarios.patches_in_force")
    return {name.removeprefix("lmdeploy.") for name in ids if name.startswith("lmdeploy.")}


def test_every_patch_has_a_test(in_force):
    assert "redirect_cuda" in in_force
    assert in_force <= {*SCENARIOS, *SERVED, *IN_OTHER_FILES}


@pytest.mark.parametrize(
    "scenario",
    [
        *(
            name
            for name in dict.fromkeys(SCENARIOS.values())
            if not before(ONLY_SOME_RELEASES.get(name, "0"))
        ),
        "scenarios.torch_is_as_it_was",
        "scenarios.a_missing_op_is_refused_by_name",
    ],
)
def test_with_the_patches(child, scenario):
    child.call("run", scenario)


@pytest.mark.long
def test_each_scenario_fails_without_its_patch(target, in_force):
    with scenario_runner(target) as forks:
        assert forks.call("run_afresh", "scenarios.generates", {}) == 0, forks.output()
        statuses = {
            patch: forks.call("run_afresh", scenario, {"DLPATCH_DISABLE": f"lmdeploy.{patch}"})
            for patch, scenario in SCENARIOS.items()
            if patch in in_force
        }
    assert [patch for patch, status in statuses.items() if status == 0] == []


@pytest.mark.long
def test_the_servers_checks_fail_without_their_patches(target, in_force):
    patches = [patch for patch in SERVED if patch in in_force]
    environment = {"DLPATCH_DISABLE": ",".join(f"lmdeploy.{patch}" for patch in patches)}
    options = Options(
        checkpoint("llama"), "float32", cache_tokens=4096, max_length=1024, environment=environment
    )
    with target.serve(options) as server:
        sampling.check(server.endpoint("chat"), "temperature")
        for interface, option in (SERVED[patch] for patch in patches):
            with pytest.raises((Exception, pytest.fail.Exception)):
                sampling.check(server.endpoint(interface), option)


@pytest.mark.long
@pytest.mark.skipif(not before("0.14"), reason="later servers notice that their engine has ended")
@pytest.mark.parametrize("patched", [True, False])
def test_the_engine_outlasts_control_c_while_a_request_is_open(target, patched):
    environment = {} if patched else {"DLPATCH_DISABLE": "lmdeploy.leave_control_c_to_server"}
    options = Options(
        checkpoint("llama"), "float32", cache_tokens=4096, max_length=1024, environment=environment
    )
    with target.serve(options) as server:
        server.client = server.client.with_options(timeout=15)
        chunks = server.endpoint("chat").create(random_prompt(10, "interrupted"), Sampling(300), stream=True)
        next(chunks)
        server.press_control_c()
        endings = []
        with suppress(Exception):  # the stream times out
            endings = [choice.finish_reason for chunk in chunks for choice in chunk.choices]
        assert ("length" in endings) == patched


@pytest.mark.long
@pytest.mark.skipif(before("0.12") or not before("0.14"), reason="the others do not have the fault")
def test_a_cancelled_request_frees_its_cache_only_with_the_patch(target, in_force):
    scenario = "scenarios.a_request_cancelled_as_it_starts_frees_its_cache"
    with scenario_runner(target) as child:
        child.call("run", scenario)
    if "end_cancelled_session" in in_force:
        with (
            scenario_runner(target, DLPATCH_DISABLE="lmdeploy.end_cancelled_session") as child,
            pytest.raises(EngineError, match="TimeoutError"),
        ):
            child.call("run", scenario)
