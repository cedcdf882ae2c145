"""The reader against the oracle, and on checkpoints that are damaged or that it does not know."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from dlpatch.checkpoints.checkpoint import Checkpoint, Loaded
from dlpatch.checkpoints.description import MODELSLIM_FILE, describe_folder
from dlpatch.errors import CheckpointError, UnsupportedError
from dlpatch.kernels.contracts import StaticW8A8Linear
from tests.engines.harness.models import checkpoint
from tests.engines.harness.models.quantised import QUANTISED, arithmetic
from tests.engines.harness.models.quantised.int8_cache import take_scales

SHORT = (
    "modelslim_mixed",
    "modelslim_old",
    "compressed_tensors_packed",
    "gptq_desc_act",
    "awq",
    "fp8",
    "mxfp4",
)
QUERY = "model.layers.0.self_attn.q_proj"


def read(folder):
    """Returns what the float model gets. The tensors come in another order than that of the files."""
    opened = Checkpoint.open(Path(folder))
    names = sorted(opened.files.headers, key=lambda name: name[::-1])
    found = opened.gather((name, opened.files.read(name)) for name in names)
    return {name: value.unpack() if isinstance(value, Loaded) else value for name, value in found}


def assert_read_as_by_the_oracle(folder):
    found, (layers, others) = read(folder), arithmetic.read(folder)
    assert len(take_scales(others)) == len(Checkpoint.open(Path(folder)).cache.layers)
    for module, layer in layers.items():
        weight = found.pop(f"{module}.weight")
        torch.testing.assert_close(weight.dequantised().double(), layer.weight, rtol=1e-6, atol=0)
        is_static = weight.op is StaticW8A8Linear
        assert layer.inputs == (
            weight.input_rounding if is_static else weight.op.rounds_inputs * "token" or None
        )
        biases = [
            bias.double() for bias in (found.pop(f"{module}.bias", None), weight.bias) if bias is not None
        ]
        nothing = torch.zeros(len(layer.weight), dtype=torch.float64)
        expected = nothing if layer.bias is None else layer.bias
        torch.testing.assert_close(sum(biases, nothing), expected, rtol=1e-6, atol=0)
    assert found.keys() == others.keys() and all(torch.equal(found[name], others[name]) for name in others)


@pytest.mark.parametrize("dtype", ["float16", pytest.param("bfloat16", marks=pytest.mark.long)])
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[] if name in SHORT else pytest.mark.long) for name in QUANTISED]
)
def test_every_layer_is_read_as_by_the_oracle(name, dtype):
    assert_read_as_by_the_oracle(checkpoint(f"{name}:{dtype}"))


@pytest.fixture
def changed(tmp_path):
    def change(name, tensors=None, settings=None):
        """Copies a checkpoint. Each function changes a dictionary in place."""
        folder = Path(shutil.copytree(checkpoint(name), tmp_path / name))
        if tensors:
            (file,) = folder.glob("*.safetensors")
            tensors(stored := {key: value.clone() for key, value in load_file(file).items()})
            save_file({key: value.contiguous() for key, value in stored.items()}, file)
        if settings:
            file = folder / describe_folder(folder).file
            document = json.loads(file.read_text())
            settings(document.get("quantization_config", document))
            file.write_text(json.dumps(document))
        return folder

    return change


def setting(**values):
    return {"settings": lambda settings: settings.update(values)}


def tensor(role, make):
    name = f"{QUERY}.{role}"
    return {"tensors": lambda tensors: tensors.update({name: make(tensors.get(name))})}


def lacking(role):
    return {"tensors": lambda tensors: tensors.pop(f"{QUERY}.{role}")}


@pytest.mark.parametrize(
    ("name", "change", "named"),
    [
        ("modelslim", setting(reduce_quant_type="per_channel"), "unknown key reduce_quant_type"),
        ("modelslim", setting(version="2.0.0"), "version 2.0.0"),
        ("modelslim", setting(metadata={"quarot": {"max_tp_size": 4}}), "rotations at run time"),
        ("modelslim", setting(optional={"other": {"a": 1}}), "unknown key other"),
        ("modelslim", setting(**{f"{QUERY}.weight": "W4A4_DYNAMIC"}), f"W4A4_DYNAMIC for {QUERY}"),
        ("modelslim", tensor("left_trans", lambda _: torch.ones(2)), "unknown tensor left_trans"),
        ("modelslim", tensor("weight_offset", torch.ones_like), "asymmetric weights"),
        (
            "compressed_tensors",
            setting(format="dense", config_groups={"a": {"weights": {"num_bits": 8}}}),
            "dense",
        ),
        ("compressed_tensors", setting(transform_config={"config_groups": {"u": 1}}), "transform_config"),
        ("compressed_tensors", setting(sparsity_config={"format": "sparse-24-bitmask"}), "sparse weights"),
        ("awq", setting(bits=8), "8-bit AWQ"),
        ("awq", setting(version="GEMV"), "gemv layout"),
        ("awq", setting(quant_method="bitsandbytes"), "bitsandbytes"),
        ("gptq", setting(bits=3), "3-bit GPTQ"),
        ("gptq", setting(checkpoint_format="marlin"), "marlin"),
        ("fp8", setting(fmt="e5m2"), "e5m2"),
    ],
)
def test_what_is_not_known_is_refused_by_name(changed, name, change, named):
    with pytest.raises(UnsupportedError, match=named):
        read(changed(name, **change))


@pytest.mark.parametrize(
    ("name", "change", "fault"),
    [
        ("modelslim", setting(**{f"{QUERY}.weight": "W8A8"}), "no tensor input_scale"),
        ("modelslim", setting(**{f"{QUERY}.weight": "FLOAT"}), "I8 values, but has no scheme"),
        ("modelslim", setting(**{f"{QUERY}.weight": "W4A8_DYNAMIC"}), "no 4-bit integers"),
        ("modelslim", tensor("weight", torch.Tensor.half), "F16 values, not I8"),
        ("modelslim", tensor("weight_scale", lambda scale: scale[1:]), r"shape \[255, 1\]"),
        ("compressed_tensors", lacking("weight_scale"), "no scales"),
        ("gptq", setting(group_size=64), "the group size is 64"),
        ("gptq_desc_act", lacking("g_idx"), "no tensor g_idx"),
        ("gptq_desc_act", tensor("g_idx", lambda groups: groups + 1), "other groups"),
        ("awq", lacking("qzeros"), "no tensor qzeros"),
        ("fp8", setting(weight_block_size=[64, 64]), "weight_scale_inv has the shape"),
    ],
)
def test_a_disagreement_names_the_file_and_the_layer(changed, name, change, fault):
    with pytest.raises(CheckpointError, match=rf"layer model\.layers\.0\.\S+ in \S+\.safetensors .*{fault}"):
        read(changed(name, **change))


@pytest.mark.parametrize("damage", [lambda file: file.write_bytes(file.read_bytes()[:-9]), Path.unlink])
def test_a_shard_that_is_cut_short_or_missing_is_named(changed, damage):
    folder = changed("modelslim_mixed")
    damage(shard := sorted(folder.glob("*.safetensors"))[1])
    with pytest.raises(CheckpointError, match=rf"{shard.name} cannot be read.*model\.layers"):
        read(folder)


def test_the_tensors_decide_which_layers_are_quantised(changed):
    """AutoAWQ's patterns are substrings, and a checkpoint may have no list at all."""
    for patterns in (["kv_a_proj"], None):
        folder = changed("awq_deepseek", **setting(modules_to_not_convert=patterns))
        layers = Checkpoint.open(folder).layers
        assert any("q_b_proj" in name for name in layers) and not any("kv_a_proj" in name for name in layers)
        shutil.rmtree(folder)


@pytest.mark.parametrize("quantiser", ["gptqmodel:4.2.5", "optimum:1.23"])
def test_a_gptq_zero_point_of_zero_survives_being_stored_less_one(changed, quantiser):
    # The zero points are 0 and then seven times 5. GPTQModel borrows from the neighbour, and others wrap.
    word = 0x55555550 - 0x11111111 if "gptqmodel" in quantiser else 0x4444444F
    change = tensor("qzeros", lambda words: torch.full_like(words, word)) | setting(
        meta={"quantizer": [quantiser]}
    )
    assert read(changed("gptq", **change))[f"{QUERY}.weight"].zeros[:9, 0].tolist() == [0, *[5] * 7, 0]


def test_older_places_of_the_settings_and_of_the_weights_are_found(changed):
    folder, expected = changed("gptq"), read(checkpoint("gptq"))[f"{QUERY}.weight"].dequantised()
    config = json.loads((folder / "config.json").read_text())
    settings = {
        key: value for key, value in config.pop("quantization_config").items() if key != "quant_method"
    }
    (folder / "quantize_config.json").write_text(json.dumps(settings))
    (folder / "config.json").write_text(json.dumps(config))
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    assert torch.equal(read(folder)[f"{QUERY}.weight"].dequantised(), expected)


def test_modelslims_description_counts_before_what_is_left_in_the_config(changed):
    folder = changed("modelslim")
    config, description = (
        json.loads((folder / name).read_text()) for name in ("config.json", MODELSLIM_FILE)
    )
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": {"quant_method": "fp8"}}))
    # As an editor on Windows saves it.
    (folder / MODELSLIM_FILE).write_text(json.dumps(description, indent=1), "utf-8-sig", newline="\r\n")
    assert describe_folder(folder).format == "modelslim"
    (folder / MODELSLIM_FILE).unlink()
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": description}))
    assert describe_folder(folder).settings == description


@pytest.mark.parametrize("key", ["text_config", "llm_config", "language_config"])
def test_the_settings_may_be_in_the_config_of_the_language_model(tmp_path, key):
    (tmp_path / "config.json").write_text(json.dumps({key: {"quantization_config": {"quant_method": "awq"}}}))
    assert describe_folder(tmp_path).format == "awq"


@pytest.mark.parametrize("option", ["ascend", " Ascend", "modelslim", None])
def test_the_option_may_name_the_format(option):
    description = describe_folder(Path(checkpoint("modelslim")))
    description.check_option(option)
    with pytest.raises(UnsupportedError, match=rf"is awq, but {MODELSLIM_FILE} says"):
        description.check_option("awq")


@pytest.mark.parametrize("method", ["mxfp4", "fp8"])
def test_a_tensor_with_all_experts_stands_for_the_float_stack(tmp_path, method):
    """gpt-oss and Qwen3-VL store them so. Their float tensors have the inputs before the outputs."""
    name, generator = "model.layers.0.mlp.experts.down_proj", torch.Generator().manual_seed(0)
    codes = torch.randint(0, 8, (3, 96, 64), generator=generator, dtype=torch.uint8)
    if method == "mxfp4":
        exponents = torch.randint(120, 130, (3, 96, 2), generator=generator, dtype=torch.uint8)
        blocks = (codes[..., ::2] + 16 * codes[..., 1::2]).view(3, 96, 2, 16)
        tensors, settings = {f"{name}_blocks": blocks, f"{name}_scales": exponents}, {}
        sizes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
        expected = sizes[codes.long()] * 2 ** (exponents - 127.0).repeat_interleave(32, 2)
    else:
        scales = torch.rand(3, 2, 2, generator=generator)
        tensors = {name: codes.mT.contiguous().to(torch.float8_e4m3fn), f"{name}_scale_inv": scales}
        settings = {"weight_block_size": [32, 64]}
        expected = codes * scales.repeat_interleave(32, 1).repeat_interleave(64, 2)[..., :96].mT
    save_file(tensors, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(
        json.dumps({"quantization_config": {"quant_method": method, **settings}})
    )
    layer = Checkpoint.open(tmp_path).layers[name]
    assert layer.is_transposed and torch.equal(read(tmp_path)[name].dequantised().view(layer.shape), expected)
