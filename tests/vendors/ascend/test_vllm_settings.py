"""Each of vllm-ascend's settings does the same here, is refused, or is reported once."""

from types import SimpleNamespace

import pytest

from dlpatch.errors import UnsupportedError
from dlpatch.vendors.ascend.workarounds import vllm_settings as settings


@pytest.mark.parametrize("value", [True, "true", "True", 1])
@pytest.mark.parametrize(
    "path",
    [
        "rejection_sampler_config.enable_block_verify",
        "rejection_sampler_config.enable_entropy_verify",
        "rl_config.enable_batch_invariant",
        "rl_config.enable_training_consistency",
    ],
)
def test_a_key_that_changes_the_tokens_is_refused(path, value):
    outer, inner = path.split(".")
    with pytest.raises(UnsupportedError, match=f"`{path}`, which changes the results"):
        settings.refuse_other_results({outer: {inner: value}})


def engine_config(model_type, **fields):
    return SimpleNamespace(
        model_config=SimpleNamespace(hf_text_config=SimpleNamespace(model_type=model_type, **fields)),
        cache_config=SimpleNamespace(cache_dtype="auto"),
        attention_config=SimpleNamespace(indexer_kv_dtype="auto"),
    )


@pytest.mark.parametrize(
    ("key", "dtypes"),
    [("enable_sparse_sfa_c8", ("int8_per_token_head", "auto")), ("enable_sparse_li_c8", ("auto", "int8"))],
)
def test_an_int8_cache_for_sparse_attention_counts_only_in_such_a_model(key, dtypes):
    config = engine_config("glm_moe_dsa", index_topk=2048)
    assert settings.take_int8_caches({key: True, "other": 1}, config) == {"other": 1}
    assert (config.cache_config.cache_dtype, config.attention_config.indexer_kv_dtype) == dtypes
    for config in engine_config("llama"), engine_config("deepseek_v4", index_topk=512, compress_ratios=[4]):
        assert key in next(settings.notices(settings.take_int8_caches({key: True}, config), {}))
        assert config.cache_config.cache_dtype == config.attention_config.indexer_kv_dtype == "auto"
    with pytest.raises(UnsupportedError, match=f"`{key}` only for .* not for hy_v4"):
        settings.take_int8_caches({key: True}, engine_config("hy_v4", index_topk=2048))


@pytest.mark.parametrize("value", [False, "false", " False", 0, None])
def test_a_setting_that_is_off_is_neither_refused_nor_reported(value):
    config = {"rl_config": {"enable_batch_invariant": value}, "enable_sparse_li_c8": value}
    settings.refuse_other_results(config)
    assert settings.take_int8_caches(config, engine_config("glm_moe_dsa", index_topk=8)) == config
    assert list(settings.notices(config, {"VLLM_ASCEND_ENABLE_NZ": "0"})) == []


def test_the_others_are_each_named_once():
    config = dict.fromkeys(settings.KEYS, True) | {"of_another_plugin": True}
    variables = dict.fromkeys(["VLLM_ASCEND_ENABLE_MLAPO", "VLLM_ASCEND_NEW", "DYNAMIC_EPLB"], "1")
    text = " ".join(settings.notices(config, variables | {"HOME": "/home", "refresh": "1"}))
    named = {name: text.count(f"`{name}`") for name in [*config, *variables, "HOME"]}
    assert {name for name, count in named.items() if count != 1} == {
        *("enable_cpu_binding", "of_another_plugin", "HOME")
    }


def test_binding_to_cores_can_be_switched_off():
    assert settings.variables({}, {}) == settings.variables({"enable_cpu_binding": "true"}, {}) == {}
    assert settings.variables({"enable_cpu_binding": False}, {}) == {"CPU_AFFINITY_CONF": "0"}


def test_the_cache_is_served_at_the_address_that_a_command_names_for_its_host():
    assert settings.variables({}, {"HCCL_IF_IP": " 192.0.2.1"}) == {"DLPATCH_TRANSPORT_ADDRESS": "192.0.2.1"}
    assert settings.variables({}, {"HCCL_IF_IP": "192.0.2.1", "VLLM_HOST_IP": "192.0.2.2"}) == {}
