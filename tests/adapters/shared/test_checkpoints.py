"""The reader of quantised checkpoints. compressed-tensors' patterns are tested in vLLM, which has it."""

import pickle

import pytest

from dlpatch.engines.shared.checkpoints import AwqScheme, Int8Scheme, read_checkpoint
from dlpatch.engines.shared.features import TITLES
from dlpatch.engines.shared.support import WORKS, Refused, Support
from dlpatch.errors import UnsupportedError

LAYER = "model.layers.0"
QKV = [f"{LAYER}.self_attn.{name}_proj" for name in "qkv"]
GATE_AND_UP = [f"{LAYER}.mlp.gate_proj", f"{LAYER}.mlp.up_proj"]
INT8 = {"num_bits": 8, "type": "int", "symmetric": True}
CHANNELS, TOKENS = INT8 | {"strategy": "channel"}, INT8 | {"strategy": "token", "dynamic": True}


def read(method, settings, **rows):
    table = dict.fromkeys(TITLES, WORKS) | {"quantised_cache": Refused("It has no op.")} | rows
    return read_checkpoint(method, settings, Support("Acme", table))


def modelslim(layers, kind="W8A8_DYNAMIC", tensors=("weight", "weight_scale", "weight_offset")):
    """A description as msmodelslim writes it: each tensor's kind, then keys whose values are no kinds."""
    kinds = {f"{layer}.{tensor}": kind for layer in layers for tensor in tensors}
    return {"lm_head.weight": "FLOAT", **kinds, "model_quant_type": kind, "metadata": {}, "group_size": 0}


def one_group(weights=CHANNELS, inputs=TOKENS):
    return {"config_groups": {"g": {"targets": ["Linear"], "weights": weights, "input_activations": inputs}}}


def test_awq_skips_a_router_but_not_the_projection_whose_name_starts_the_same():
    checkpoint = read("awq", {"group_size": 128, "modules_to_not_convert": ["mlp.gate"]})
    assert checkpoint.scheme_for([f"{LAYER}.mlp.gate"]) is None
    assert checkpoint.scheme_for(GATE_AND_UP) == AwqScheme(128)
    assert checkpoint.scheme_for([f"{LAYER}.mlp.gate_up_proj"]) == AwqScheme(128)


@pytest.mark.parametrize("entry", ["model.layers.1", "model.layers.1.", "layers.1.mlp"])
def test_awq_skips_everything_inside_a_listed_module(entry):
    checkpoint = read("awq", {"q_group_size": 64, "w_bit": 4, "modules_to_not_convert": [entry]})
    assert checkpoint.scheme_for(["model.layers.1.mlp.down_proj"]) is None
    assert checkpoint.scheme_for(["model.layers.12.mlp.down_proj"]) == AwqScheme(64)


def test_awq_without_groups():
    assert read("awq", {"bits": 4, "group_size": -1}).scheme_for(QKV) == AwqScheme(None)


def test_modelslim_quantises_the_layers_that_it_lists():
    checkpoint = read("modelslim", modelslim(QKV) | modelslim(GATE_AND_UP, "FLOAT", ["weight"]))
    assert checkpoint.scheme_for(QKV) == Int8Scheme(has_offset=True)
    assert checkpoint.scheme_for(GATE_AND_UP) is None
    without_offsets = read("modelslim", modelslim(QKV, tensors=["weight", "weight_scale"]))
    assert without_offsets.scheme_for(QKV) == Int8Scheme(has_offset=False)


@pytest.mark.parametrize("quantised", [QKV[1:], QKV[:1]], ids=["q is float", "k and v are float"])
def test_a_fused_layer_that_is_partly_quantised_is_refused(quantised):
    with pytest.raises(UnsupportedError, match=r"q_proj, .*v_proj in the same way, but Acme fuses them"):
        read("modelslim", modelslim(quantised)).scheme_for(QKV)


def test_smooth_quant_leaves_only_the_head_in_float():
    checkpoint = read("smooth_quant", {"quant_dtype": "int8"})
    assert checkpoint.scheme_for(QKV) == Int8Scheme()
    assert checkpoint.scheme_for(["lm_head"]) is None


@pytest.mark.parametrize(
    ("method", "settings", "message"),
    [
        ("modelslim", modelslim(QKV) | {"kv_cache_type": "C8"}, r"quantised KV cache \(kv_cache_type=C8\)"),
        ("modelslim", modelslim(QKV) | {"fa_quant_type": "FAQuant"}, "fa_quant_type=FAQuant"),
        ("modelslim", modelslim(QKV, "W8A8") | modelslim(GATE_AND_UP), "ModelSlim's W8A8 linear"),
        ("awq", {"bits": 8}, "8-bit AWQ"),
        ("awq", {"zero_point": False}, "without zero points"),
        ("awq", {"version": "GEMV"}, "the gemv layout"),
        ("awq", {"lm_head": True}, "a quantised output head"),
        ("compressed-tensors", one_group() | {"kv_cache_scheme": INT8}, "a quantised KV cache"),
        ("compressed-tensors", one_group() | {"transform_config": {"a": 1}}, "rotated linear"),
        ("compressed-tensors", one_group() | {"sparsity_config": {"format": "sparse-24"}}, "sparse linear"),
        ("compressed-tensors", one_group(CHANNELS | {"type": "float"}), "weights in symmetric FP8"),
        ("compressed-tensors", one_group(inputs=None), "inputs in unquantised form"),
        ("compressed-tensors", one_group(inputs=INT8 | {"strategy": "tensor"}), "symmetric int8 by tensor"),
        ("smooth_quant", {"quant_dtype": "float8_e4m3fn"}, "float8_e4m3fn linear"),
        ("gptq", {"bits": 4}, "gptq linear"),
    ],
)
def test_what_no_op_can_run_is_refused_by_name(method, settings, message):
    with pytest.raises(UnsupportedError, match=message):
        read(method, settings)


def test_the_engines_table_refuses_a_format():
    assert read("compressed-tensors", one_group()).method == "compressed-tensors"
    with pytest.raises(UnsupportedError, match="Acme cannot load it"):
        read("compressed-tensors", one_group(), compressed_tensors=Refused("Acme cannot load it."))


def test_quantised_experts_and_heads_are_refused():
    checkpoint = read("modelslim", modelslim(["lm_head", "model.layers.1.mlp.experts.3.w2"]))
    checkpoint.check_experts("model.layers.0.mlp.experts")
    with pytest.raises(UnsupportedError, match=r"quantised experts in model\.layers\.1\.mlp\.experts"):
        checkpoint.check_experts("model.layers.1.mlp.experts")
    with pytest.raises(UnsupportedError, match="a quantised output head"):
        checkpoint.check_output_head()
    # AWQ checkpoints do not list their float head.
    read("awq", {"bits": 4}).check_output_head()
    with pytest.raises(UnsupportedError, match="quantised experts"):
        read("awq", {"bits": 4}).check_experts("model.layers.0.mlp.experts")


def test_aliases_hold_beside_the_checkpoints_names_and_survive_pickling():
    checkpoint = read("modelslim", modelslim(QKV))
    checkpoint.add_aliases(lambda name: [f"language_model.{name}"])
    checkpoint = pickle.loads(pickle.dumps(checkpoint))
    assert checkpoint.scheme_for([f"language_model.{name}" for name in QKV]) == Int8Scheme(has_offset=True)
    assert checkpoint.scheme_for(QKV) == Int8Scheme(has_offset=True)
