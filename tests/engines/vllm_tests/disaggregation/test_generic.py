"""vLLM's generic connectors, and a user's own. Each must spare a prefill after the prefix cache is gone."""

import json
from dataclasses import replace

import pytest

from tests.engines.harness.checks import compare, situations
from tests.engines.harness.models.drafters.hybrid_mtp import checkpoints
from tests.engines.harness.protocol import Sampling
from tests.engines.harness.running.processes import EngineError
from tests.engines.harness.text import random_prompt
from tests.engines.vllm_tests.disaggregation.nodes import DECODE, PREFILL, as_node, through_both
from tests.engines.vllm_tests.starts import since, small
from tests.engines.vllm_tests.test_patches import run

pytestmark = [pytest.mark.long, since("0.36")]
BOTH, OWN = "kv_both", f"{__package__}.own_connector"
PROMPT, HOST_BYTES = random_prompt(300, "kept"), {"cpu_bytes_to_use": 64 << 20}


def forget(engine):
    return engine.reset_prefix_cache()


def computed(engine, prompt):
    """Checks the answer, and returns how many tokens of the prompt were computed."""
    with engine.observed.watch() as steps:
        answers = situations.answer(engine, [prompt], [8], logprobs=3)
    compare.assert_all_greedy(engine.model, answers, engine.dtype)
    return len(prompt) - steps[0][0].cached


def assert_saves_and_loads(engine, at_least=256):
    assert computed(engine, PROMPT) == len(PROMPT)
    # Short prompts write over the blocks, so that a load which does nothing shows.
    situations.answer(engine, [random_prompt(120, f"other {number}") for number in range(16)], [2] * 16)
    assert engine.run(forget)
    assert computed(engine, PROMPT) <= len(PROMPT) - at_least


@pytest.mark.parametrize(
    ("connector", "family", "ranks"),
    [
        ("OffloadingConnector", "qwen3_next", 1),
        ("OffloadingConnector", "deepseek_v32", 2),
        ("SimpleCPUOffloadConnector", "qwen3_next", 1),
        ("SimpleCPUOffloadConnector", "gpt_oss", 1),
    ],
)
def test_blocks_come_back_from_the_hosts_memory(target, connector, family, ranks):
    options = small(target, family, ranks=ranks)
    with target.offline(as_node(options, BOTH, connector, kv_connector_extra_config=HOST_BYTES)) as engine:
        assert_saves_and_loads(engine, at_least=128)


@pytest.mark.dtype("float32")
@pytest.mark.parametrize("connector", ["OffloadingConnector", "SimpleCPUOffloadConnector"])
def test_states_come_back_with_drafts_in_a_cache_that_is_too_small(target, connector, tmp_path):
    plain, drafting = checkpoints("Qwen3NextForCausalLM", tmp_path)
    arguments = {"speculative_config": {"method": "mtp", "num_speculative_tokens": 2}}
    options = small(target, "qwen3_next", cache_tokens=None, engine_arguments=arguments)
    options.engine_arguments["num_gpu_blocks_override"] = 48
    options = as_node(replace(options, model=drafting), BOTH, connector, kv_connector_extra_config=HOST_BYTES)
    prompts = [random_prompt(270 + 9 * number, f"turn {number}") for number in range(6)]
    with target.offline(options) as engine:
        first = situations.answer(engine, prompts, [100] * 6, logprobs=3)
        assert engine.run(forget)
        with engine.observed.watch() as steps:
            second = situations.answer(engine, [p + a.tokens for p, a in first], [8] * 6, logprobs=3)
    assert all(part.cached for step in steps for part in step)
    for prompt, answer in first + second:
        expected = plain.logprobs(prompt, answer.tokens)
        compare.assert_close(plain.folder, compare.logprob_errors(expected, answer), "float32")


def test_the_option_for_offloading_names_the_connector(target):
    with target.offline(small(target, "gpt_oss", engine_arguments={"kv_offloading_size": 0.0625})) as engine:
        assert_saves_and_loads(engine)


@pytest.mark.parametrize("family", ["llama", "deepseek_v32"])
def test_the_example_connector_saves_to_files(target, family, tmp_path):
    folder = {"shared_storage_path": str(tmp_path)}
    options = as_node(small(target, family), BOTH, "ExampleConnector", kv_connector_extra_config=folder)
    with target.offline(options) as engine:
        assert_saves_and_loads(engine)
    assert list(tmp_path.glob("*/*.cache_1.safetensors"))


def test_a_users_connector_beside_dlpatchs_own(target):
    options = small(target, "llama", chunk_tokens=512)
    children = [
        {"kv_connector": "DlpatchConnector", "kv_role": PREFILL},
        {"kv_connector": "OnePrefix", "kv_role": BOTH, "kv_connector_module_path": OWN},
    ]
    both = as_node(options, PREFILL, "MultiConnector", kv_connector_extra_config={"connectors": children})
    with target.offline(both) as prefill, target.offline(as_node(options, DECODE)) as decode:
        assert_saves_and_loads(prefill, at_least=128)
        compare.assert_all_greedy(decode.model, through_both(prefill, decode, [PROMPT]), decode.dtype)


@pytest.mark.on_host
def test_the_benchmarks_connector_fills_the_cache_with_its_value(target):
    settings = {"uncached_prompt_tokens": 1}
    options, answers = small(target, "llama", prefix_caching=False), []
    for name, mean in (("DecodeBenchConnector", 0.5), ("PrefillBenchConnector", -0.5)):
        extra = settings | {"fill_mean": mean}
        with target.offline(as_node(options, BOTH, name, kv_connector_extra_config=extra)) as engine:
            with engine.observed.watch() as steps:
                answers += engine.complete(PROMPT, Sampling(2, logprobs=3))
            assert steps[0][0] == (len(PROMPT) - 1, 1)
    assert answers[0].logprobs != answers[1].logprobs


@pytest.mark.on_host
def test_the_benchmarks_connector_fills_nothing_without_connectors_on_own_caches(target):
    options = as_node(small(target, "llama"), BOTH, "DecodeBenchConnector")
    with target.offline(
        replace(options, environment={"DLPATCH_DISABLE": "vllm.connectors_on_own_caches"})
    ) as it:
        it.complete(PROMPT, Sampling(2))
        assert "not found in KV caches" in it.child.output()


@pytest.mark.on_host
def test_a_connector_that_knows_only_paged_caches_gets_no_recurrent_state(target):
    options = as_node(small(target, "qwen3_next"), BOTH, "DecodeBenchConnector")
    with (
        pytest.raises(EngineError, match="DecodeBenchConnector with recurrent states"),
        target.offline(options),
    ):
        pass


@pytest.mark.on_host
def test_the_others_are_refused_by_name(target):
    def named(name, **more):
        return {"kv_transfer_config": {"kv_connector": name, "kv_role": BOTH, **more}}

    nixl = {"connectors": [named("NixlConnector")["kv_transfer_config"]]}
    cases = {
        "This is MooncakeStoreConnector": named("MooncakeStoreConnector"),
        "This is AscendStoreConnector": named("AscendStoreConnector"),
        "This is NixlConnector": named("MultiConnector", kv_connector_extra_config=nixl),
        "This is LMCacheMPConnector": {"kv_offloading_size": 1, "kv_offloading_backend": "lmcache"},
        "MultiConnector would save nothing": named("MultiConnector"),
        "would save nothing without": named("SimpleCPUOffloadConnector") | {"enable_prefix_caching": False},
        "`spec_name`": named("OffloadingConnector", kv_connector_extra_config={"spec_name": "Tiering"}),
        "would share a file": named("ExampleConnector") | {"tensor_parallel_size": 2},
        "OverRdma gives the cache's memory": named("OverRdma", kv_connector_module_path=OWN),
        "in the place of DlpatchConnector": named("DlpatchConnector") | {"kv_offloading_size": 1},
    }
    script = f"""
        import json, dlpatch, pytest, vllm
        for message, arguments in json.loads({json.dumps(cases)!r}).items():
            with pytest.raises(Exception, match=message):
                vllm.LLM({small(target, "llama").model!r}, **arguments)
    """
    run(target, script)
