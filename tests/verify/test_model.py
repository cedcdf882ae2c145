"""Finding, fetching and cutting a checkpoint."""

import json
import shutil
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from dlpatch.errors import ConfigurationError
from dlpatch.verify.model import obtain as obtaining
from dlpatch.verify.model.obtain import obtain

SHARDS = {
    "a.safetensors": [
        "model.embed_tokens.weight",
        "model.layers.0.mlp.experts.3.weight",
        "visual.blocks.3.weight",
    ],
    "b.safetensors": [
        "model.layers.1.weight",
        "model.layers.2.weight",
        "model.layers.10.weight",
        "lm_head.weight",
    ],
    "c.safetensors": ["model.layers.3.weight", "model.layers.11.eh_proj.weight", "mtp.layers.0.weight"],
}
KEPT = {*SHARDS["a.safetensors"], "model.layers.1.weight", "lm_head.weight"}
DECODER = {"num_hidden_layers": 11, "layer_types": list("abcdefghijk"), "num_nextn_predict_layers": 1}


def tensor(name):
    return np.arange(len(name), dtype=np.float16)


@pytest.fixture
def model(tmp_path):
    folder = tmp_path / "Model-7B"
    folder.mkdir()
    for file, names in SHARDS.items():
        save_file({name: tensor(name) for name in names}, folder / file, metadata={"format": "pt"})
    files = {name: file for file, names in SHARDS.items() for name in names}
    documents = {
        "config.json": {"text_config": DECODER, "vision_config": {"num_hidden_layers": 11}},
        "model.safetensors.index.json": {"metadata": {"total_size": 1 << 30}, "weight_map": files},
        "quant_model_description.json": {"model_quant_type": "W8A8_DYNAMIC"} | dict.fromkeys(files, "FLOAT"),
        "tokenizer.json": {},
    }
    for name, document in documents.items():
        (folder / name).write_text(json.dumps(document))
    return folder


@pytest.fixture
def hub(model, tmp_path, monkeypatch):
    """Serves `model` as acme/model from a hub that cannot list, and returns the names that were fetched."""
    fetched = []

    class EntryNotFoundError(Exception):
        pass

    def hf_hub_download(repository, name, revision):
        if repository != "acme/model":
            raise OSError("404 Client Error.\nA long explanation.")
        if not (model / name).exists():
            raise EntryNotFoundError
        fetched.append(name)
        (tmp_path / "snapshot").mkdir(exist_ok=True)
        return shutil.copy(model / name, tmp_path / "snapshot")

    library = SimpleNamespace(hf_hub_download=hf_hub_download, EntryNotFoundError=EntryNotFoundError)
    monkeypatch.setitem(sys.modules, "huggingface_hub", library)
    monkeypatch.setitem(sys.modules, "huggingface_hub.errors", library)
    return fetched


def test_a_cut_has_only_the_first_layers_and_links_what_it_can(model, tmp_path):
    before = {path: path.read_bytes() for path in model.iterdir()}
    cut, total = obtain(str(model), 2, tmp_path / "scratch")
    assert (cut.layers, total, cut.folder.name) == (2, 11, "Model-7B")
    tensors = {
        name: value for path in cut.folder.glob("*.safetensors") for name, value in load_file(path).items()
    }
    np.testing.assert_equal(tensors, {name: tensor(name) for name in KEPT})
    assert set(cut.file_of) == KEPT
    assert set(cut.read_json("quant_model_description.json")) == {*KEPT, "model_quant_type"}
    assert cut.config == {
        "text_config": {"num_hidden_layers": 2, "layer_types": ["a", "b"], "num_nextn_predict_layers": 0},
        "vision_config": {"num_hidden_layers": 11},
    }
    assert {path.name for path in cut.folder.iterdir() if path.is_symlink()} == {
        "a.safetensors",
        "tokenizer.json",
    }
    assert {path: path.read_bytes() for path in model.iterdir()} == before


@pytest.mark.parametrize("layers", [None, 11])
def test_a_whole_model_is_used_where_it_lies(model, tmp_path, layers):
    assert obtain(str(model), layers, tmp_path / "scratch")[0].folder == model


def test_only_the_shards_of_the_kept_layers_are_fetched(hub, tmp_path):
    assert set(obtain("acme/model", 2, tmp_path / "scratch")[0].file_of) == KEPT
    assert [name for name in hub if name.endswith(".safetensors")] == ["a.safetensors", "b.safetensors"]
    assert "tokenizer.json" in hub


def test_a_models_own_code_is_fetched_with_its_imports_only_if_trusted(hub, model, tmp_path):
    config = DECODER | {"auto_map": {"AutoModelForCausalLM": "modeling_acme.Acme"}}
    (model / "config.json").write_text(json.dumps(config))
    (model / "modeling_acme.py").write_text("from .layers import Layer\n")
    (model / "layers.py").write_text("from .modeling_acme import Acme\n")
    obtain("acme/model", 1, tmp_path / "untrusted")
    obtain("acme/model", 1, tmp_path / "trusted", with_code=True)
    assert [name for name in hub if name.endswith(".py")] == ["modeling_acme.py", "layers.py"]


@pytest.mark.parametrize("stem", ["quant_model_weights", "quant_model_weight_w8a8_dynamic"])
def test_modelslims_own_files_are_fetched_and_cut_and_a_copied_index_is_not(hub, model, tmp_path, stem):
    description = "quant_model_description" + stem.removeprefix("quant_model_weight").strip("s") + ".json"
    (model / "quant_model_description.json").rename(model / description)
    (model / "model.safetensors.index.json").rename(model / f"{stem}.safetensors.index.json")
    (model / "model.safetensors.index.json").write_text('{"weight_map": {"x": "float.safetensors"}}')
    for source in (str(model), "acme/model"):
        cut, _ = obtain(source, 2, tmp_path / f"scratch{len(source)}")
        assert set(cut.file_of) == set(cut.read_json(description)) - {"model_quant_type"} == KEPT
    assert [name for name in hub if name.endswith(".safetensors")] == ["a.safetensors", "b.safetensors"]


@pytest.mark.parametrize(("layers", "has_cache"), [(2, False), (3, True)])
def test_a_cut_has_an_int8_cache_only_if_one_of_its_layers_has(model, tmp_path, layers, has_cache):
    kinds = {"fa_quant_type": "FAKQuant", "model.layers.2.self_attn.fa_k.scale": "FAQuant"}
    (model / "quant_model_description.json").write_text(json.dumps(kinds | {"version": "1.0.0"}))
    settings = obtain(str(model), layers, tmp_path / "scratch")[0].description.settings
    assert settings == {"version": "1.0.0"} | (kinds if has_cache else {})


def test_a_model_too_large_for_the_host_is_refused_before_its_download(hub, tmp_path, monkeypatch):
    monkeypatch.setattr(obtaining.host, "memory", lambda: (1 << 29, 1 << 29))
    with pytest.raises(ConfigurationError, match=r"1\.1 GiB .* 0\.5 GiB are free\. Try --layers 4\."):
        obtain("acme/model", None, tmp_path / "scratch")
    assert not [name for name in hub if name.endswith(".safetensors")]


def test_an_unknown_name_is_refused(hub, tmp_path):
    with pytest.raises(ConfigurationError, match=r"no folder acme/other, .*\(OSError: 404 Client Error\.\)"):
        obtain("acme/other", None, tmp_path)


@pytest.mark.parametrize(
    ("spoil", "layers", "message"),
    [
        (lambda model: None, 0, "Choose from 1 to this model's 11"),
        (lambda model: None, 12, "Choose from 1 to this model's 11"),
        (shutil.rmtree, None, "There is no folder"),
        (lambda model: (model / "config.json").unlink(), None, "has no config.json"),
        (lambda model: (model / "config.json").write_text("{"), None, "Cannot read"),
        (lambda model: (model / "config.json").write_text("{}"), None, "how many layers"),
        (lambda model: (model / "b.safetensors").unlink(), None, "b.safetensors: No such file"),
        (lambda model: (model / "b.safetensors").write_text("version https://git-lfs"), 2, "not a whole"),
        (lambda model: (p := model / "a.safetensors").write_bytes(p.read_bytes()[:-1]), None, "not a whole"),
        (lambda model: [path.unlink() for path in model.glob("*.safetensors*")], None, "has no weights"),
    ],
)
def test_a_bad_model_is_refused_with_the_cause(model, tmp_path, spoil, layers, message):
    spoil(model)
    with pytest.raises(ConfigurationError, match=message):
        obtain(str(model), layers, tmp_path / "scratch")
