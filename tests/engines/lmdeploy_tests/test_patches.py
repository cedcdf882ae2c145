"""Each patch has a test that passes with it, and fails without it for the patch's own reason."""

import importlib
import pkgutil
import re
import sys
from pathlib import Path

import openai
import pytest

from tests.engines.harness.models import checkpoint
from tests.engines.harness.protocol import Options, Sampling
from tests.engines.harness.running.processes import EngineError
from tests.engines.harness.text import random_prompt
from tests.engines.lmdeploy_tests import cases
from tests.engines.lmdeploy_tests.child import scenario_runner
from tests.engines.lmdeploy_tests.switching import TESTED, each_without, switched_off
from tests.engines.survey.needed import NEEDED

pytestmark = pytest.mark.on_host

NO_CUDA = r"not compiled with CUDA|no NVIDIA driver|No CUDA GPUs|dummy base class|requires CUDA"


def uses_cuda_in(function):
    return rf"(?s), in {function}\n.*({NO_CUDA})"


def asserts(message):
    return f"AssertionError: {message}"


# By patch: its scenario, and a pattern that the output has when the scenario runs without the patch.
SCENARIOS = {
    # patches/backend.py
    "select_backend": ("engine.generates", "Unsupported device type: cpu"),
    "select_builder_backend": ("engine.generates", "Unsupported device type: cpu"),
    "contiguous_caches": ("engine.generates", "key_cache must have stride|the cache is not contiguous"),
    "eager_rotary_angles": ("startup.compiles_nothing", asserts("the rotary angles are compiled")),
    "keep_block_size": ("models.a_latent_cache_keeps_its_block_size", asserts("the block size was changed")),
    # patches/device.py
    "redirect_cuda": ("engine.generates", uses_cuda_in("__init__")),
    "inputs_to_device": ("engine.generates", uses_cuda_in("_try_to_cuda")),
    "device_memory": ("engine.generates", uses_cuda_in("get_gpu_memory")),
    "weights_on_device": ("engine.generates", uses_cuda_in("build_model")),
    "cache_on_device": ("engine.generates", uses_cuda_in("build_cache_engine")),
    "warm_up_one_sequence": ("engine.generates", uses_cuda_in("warmup")),
    "release_loading_threads": (
        "startup.the_loading_thread_keeps_no_openmp_workers",
        asserts("the OpenMP workers"),
    ),
    # patches/disaggregation.py
    "tcp_connection": (
        "disaggregation.a_prefill_is_held_for_a_limited_time",
        "has no attribute 'held_sequence'",
    ),
    "hold_prefilled_cache": (
        "disaggregation.a_prefill_is_held_for_a_limited_time",
        asserts("the cache is still held"),
    ),
    "fetch_caches": (
        "disaggregation.a_failed_transfer_prefills_on_the_decode_node",
        "in _migration_loop_process_ready",
    ),
    "finish_steps_before_transfer": (
        "disaggregation.a_transfer_waits_for_the_steps_already_sent",
        "'dlpatch_reached'|KeyError: 'inputs'",
    ),
    "prefill_after_transfer": (
        "disaggregation.a_failed_transfer_prefills_on_the_decode_node",
        r"(?s)prefills here.*IndexError: index 1 is out of bounds",
    ),
    "offer_tcp": ("proxy.the_proxy_offers_tcp", "invalid choice: 'TCP'"),
    # patches/models.py
    "no_flash_mla": ("models.deepseek_generates", uses_cuda_in("flash_mla_available")),
    "float32_images": ("models.images_may_be_float32", "float32"),
    # patches/ranks.py, sampling.py and scheduling.py
    "receive_off_the_loop": ("processes.a_rank_keeps_running_at_the_barrier", asserts("the ranks hang")),
    "fast_greedy_sampling": (
        "sampling.greedy_sampling_is_faster_than_torchs_argmax",
        asserts("it is no faster"),
    ),
    "isolate_cached_prefill": (
        "scheduling.workloads_keep_the_rules",
        asserts("seed .* reads the cache shares a step"),
    ),
    "answer_between_steps": ("scheduling.an_answer_comes_in_parts", asserts("the answer came at once")),
    # patches/startup.py
    "torchvision_schemas": ("startup.torchvision_imports", "operator torchvision::nms does not exist"),
    "choose_pytorch_engine": ("startup.turbomind_is_not_tried", asserts("TurboMind was tried")),
    "accept_vendor": ("engine.generates", r"assert self\.dtype in"),
    "fit_options": ("support.an_option_is_refused", "DID NOT RAISE"),
    "offer_vendor": ("startup.command_line_takes_vendor_and_float32", "invalid choice: 'cpu'"),
    "offer_float32": ("startup.command_line_takes_vendor_and_float32", "invalid choice: 'float32'"),
    "default_batch_size": ("engine.generates", "in get_max_batch_size"),
    "bfloat16_from_limits": ("startup.bfloat16_is_kept", asserts("bfloat16 is not offered")),
    "leave_dlinfer_out": ("startup.dlinfer_is_not_needed", "No module named 'dlinfer'"),
    "check_vendor_device": ("engine.generates", "PyTorch is not available"),
    # fixes/cancellation.py
    "end_cancelled_session": (
        "processes.a_request_cancelled_as_it_starts_frees_its_cache",
        asserts("the cache of the cancelled request"),
    ),
    # fixes/disaggregation.py
    "drop_link_at_once": ("disaggregation.a_node_drops_its_link", asserts("the link was not dropped")),
    "clear_migration_event": (
        "disaggregation.a_failed_transfer_prefills_on_the_decode_node",
        asserts("the engine did not answer"),
    ),
    "advance_prefill_chunks": (
        "disaggregation.a_prefill_node_finishes_a_long_prompt",
        asserts("the engine did not answer"),
    ),
    "remember_session": ("disaggregation.completion_ids_name_the_session", asserts("the id is not")),
    "chat_session_id": ("disaggregation.chat_ids_name_the_session", asserts("the id is not")),
    "completion_session_id": ("disaggregation.completion_ids_name_the_session", asserts("the id is not")),
    # fixes/models.py
    "route_within_groups": ("models.deepseek_generates", asserts(".* transformers")),
    "vision_activation": (
        "models.the_vision_tower_takes_the_configs_activation",
        asserts("the activation is not"),
    ),
    # fixes/processes.py
    "finish_handshake": (
        "processes.the_engine_process_survives_its_handshake",
        "(?s)in _mp_proc.*(EOFError|BrokenPipeError|ConnectionResetError)",
    ),
    "stop_health_monitor": (
        "processes.the_health_monitor_stops_at_any_moment",
        asserts("the monitor did not stop"),
    ),
    # fixes/proxy.py
    "answer_with_openai_errors": (
        "proxy.a_client_gets_the_nodes_failure_as_an_openai_error",
        asserts("the proxy answered with a bare 500"),
    ),
    "report_node_errors": ("proxy.a_dead_node_is_an_error", "DID NOT RAISE"),
    "report_stream_errors": (
        "proxy.a_dead_node_is_an_error_in_a_stream",
        asserts("clients would skip the line"),
    ),
    "report_hybrid_errors": ("proxy.a_dead_hybrid_node_is_an_error", "DID NOT RAISE"),
    "report_hybrid_stream_errors": ("proxy.a_dead_hybrid_node_is_an_error_in_a_stream", "DID NOT RAISE"),
    "one_handshake_at_a_time": ("proxy.failed_handshakes_all_end", asserts("the handshakes ended in")),
    "forget_links": (
        "proxy.a_prefill_node_takes_its_links_with_it",
        asserts("the link has outlived its node"),
    ),
    # fixes/sampling.py and scheduling.py
    "top_k_within_vocabulary": ("sampling.top_k_may_exceed_the_vocabulary", "k out of range"),
    "penalise_newest_token": (
        "sampling.the_newest_token_is_penalised",
        asserts("the newest token was not counted"),
    ),
    "keep_returned_logits": ("models.a_reward_model_gives_its_score", asserts("the score is 1.25 times")),
    "copy_last_logits": ("models.a_reward_model_gives_its_score", asserts("the score is 1.25 times")),
    "forget_cancelled_chunks": (
        "engine.a_prompt_is_cancelled_between_chunks",
        "in index_select_model_inputs",
    ),
    "keep_window_blocks": (
        "scheduling.blocks_reserved_ahead_leave_the_window_whole",
        asserts("a block inside the window"),
    ),
}
# The other scenarios hold in every release. These need code that only some have, or start another process.
ONLY_WHERE_PATCHED = {
    "processes.the_health_monitor_stops_at_any_moment",
    "models.images_may_be_float32",
    "disaggregation.chat_ids_name_the_session",
    "disaggregation.completion_ids_name_the_session",
    "processes.a_request_cancelled_as_it_starts_frees_its_cache",
}
# The scenarios that only `make matrix` runs.
LONG = set()
for found in pkgutil.iter_modules(cases.__path__):
    topic = importlib.import_module(f"{cases.__name__}.{found.name}")
    SCENARIOS |= topic.SCENARIOS
    ONLY_WHERE_PATCHED |= getattr(topic, "ONLY_WHERE_PATCHED", set())
    LONG |= getattr(topic, "LONG", set())
WORDS = random_prompt(12, "served")


def penalties_change_the_answer(server):
    (plain,), (penalised,) = (
        server.endpoint("chat").complete(WORDS, Sampling(48, presence_penalty=penalty)) for penalty in (0, 2)
    )
    assert plain.tokens != penalised.tokens, "the penalty was ignored"


def a_logit_bias_changes_the_answer(server):
    (plain,) = server.endpoint("chat").complete(WORDS, Sampling(1))
    (biased,) = server.endpoint("chat").complete(WORDS, Sampling(1, logit_bias={plain.tokens[0]: -100}))
    assert plain.tokens != biased.tokens


def is_refused(interface, **sampling):
    def check(server):
        (field,) = sampling
        with pytest.raises(EngineError, match=f"^400.*dlpatch does not support.*`{field}`"):
            server.endpoint(interface).complete(WORDS, Sampling(4, **sampling))

    return check


def an_unknown_field_is_refused(server):
    with pytest.raises(EngineError, match=r"^4.*has no field `min_tokens`"):
        server.endpoint("chat").complete(WORDS, Sampling(4), min_tokens=2)


def an_image_is_refused(server):
    content = [{"type": "text", "text": "aa"}, {"type": "image_url", "image_url": {"url": "data:,"}}]
    with pytest.raises(openai.BadRequestError):
        server.client.chat.completions.create(
            model=server.name, messages=[{"role": "user", "content": content}], max_tokens=1
        )


NOT_REFUSED = (pytest.fail.Exception, "DID NOT RAISE")
# By patch: a check of a running server, and the error that it raises without the patch.
SERVER_CHECKS = {
    "apply_penalties": (penalties_change_the_answer, AssertionError, "the penalty was ignored"),
    "send_logit_bias": (a_logit_bias_changes_the_answer, openai.InternalServerError, None),
    "check_bodies": (an_unknown_field_is_refused, *NOT_REFUSED),
    "refuse_ignored_fields": (is_refused("completions", logprobs=1), *NOT_REFUSED),
    "refuse_media_for_text_models": (an_image_is_refused, *NOT_REFUSED),
    "refuse_several_samples": (is_refused("chat", n=3), *NOT_REFUSED),
    "refuse_ignored_fields_and_penalties": (is_refused("chat", frequency_penalty=0.7), *NOT_REFUSED),
}


@pytest.fixture(scope="module")
def states(run_scenario):
    """The state of each patch of the adapter, also of those for other releases."""
    states = run_scenario("engine.patch_states")
    return {id.removeprefix("lmdeploy."): state for id, state in states.items() if id.startswith("lmdeploy.")}


@pytest.fixture(scope="module")
def forks(target):
    with scenario_runner(target) as parent:
        yield parent


def server_without(target, patch):
    sizes = {"cache_tokens": 4096, "max_length": 1024}
    return target.serve(Options(checkpoint("llama"), "float32", environment=switched_off(patch), **sizes))


def test_every_patch_has_a_test_that_switches_it_off(states):
    engines = Path(__file__).parents[1]
    for file in engines.rglob("test_*.py"):
        if "lmdeploy_tests.switching" in file.read_text():
            importlib.import_module(".".join(file.relative_to(engines.parents[1]).with_suffix("").parts))
    assert states.keys() == TESTED | NEEDED["lmdeploy"].keys()


@pytest.mark.parametrize(
    "scenario",
    [
        pytest.param(scenario, marks=[pytest.mark.long] if scenario in LONG else [])
        for scenario in dict.fromkeys(scenario for scenario, _ in SCENARIOS.values())
    ],
)
def test_a_scenario_passes_with_the_patches(run_scenario, states, scenario):
    is_needed = any(states[patch] != "skipped" for patch, (name, _) in SCENARIOS.items() if name == scenario)
    if scenario in ONLY_WHERE_PATCHED and not is_needed:
        pytest.skip("This release does not have the fault.")
    run_scenario(scenario)


def test_a_miscounted_request_fails(run_scenario):
    run_scenario("engine.a_miscounted_request_fails")


def test_torch_is_as_it_was(run_scenario):
    run_scenario("startup.torch_is_as_it_was")


@pytest.mark.long
def test_a_full_cache_changes_no_answer(run_scenario):
    run_scenario("requests.preemption.a_full_cache_changes_no_answer")


@pytest.mark.long
def test_a_fork_passes_with_the_patches(forks):
    outcome, output = forks.call("run_in_fork", "engine.generates", {})
    assert outcome == "passed", output


@pytest.mark.long
@each_without(*SCENARIOS)
def test_a_scenario_fails_without_its_patch(forks, states, without):
    if states[without] == "skipped":
        pytest.skip("The patch is for other releases.")
    if without == "stop_health_monitor" and sys.version_info >= (3, 12):
        pytest.skip("This Python does not swallow the cancellation.")
    scenario, reason = SCENARIOS[without]
    outcome, output = forks.call("run_in_fork", scenario, switched_off(without))
    print(output)
    assert outcome == "raised" and re.search(reason, output)


@pytest.mark.long
def test_the_servers_checks_pass_with_the_patches(target, states):
    with server_without(target, None) as server:
        for patch, (check, *_) in SERVER_CHECKS.items():
            if states[patch] != "skipped":
                check(server)


@pytest.mark.long
@each_without(*SERVER_CHECKS)
def test_a_servers_check_fails_without_its_patch(target, states, without):
    if states[without] == "skipped":
        pytest.skip("The patch is for other releases.")
    check, error, message = SERVER_CHECKS[without]
    with server_without(target, without) as server:
        assert server.endpoint("chat").complete(WORDS, Sampling(1))[0].tokens
        with pytest.raises(error, match=message):
            check(server)
