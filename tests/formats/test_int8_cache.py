"""The reader's side of a quantised KV cache: each rank's share of the scales, and what is refused."""

import json
import logging
import re
from pathlib import Path

import numpy as np
import pytest
import torch

from dlpatch.checkpoints import cache
from dlpatch.checkpoints.checkpoint import Checkpoint
from dlpatch.checkpoints.description import Description
from dlpatch.errors import CheckpointError, UnsupportedError
from tests.engines.harness.models import custom_checkpoint
from tests.engines.harness.models.quantised import QUANTISED
from tests.engines.harness.models.quantised.int8_cache import INT8_CACHES
from tests.engines.harness.models.storage_types import serialise

pytestmark = pytest.mark.torch

LAYER = "model.layers.1.self_attn"
SCALE = f"{LAYER}.k_proj.kv_cache_scale"
RAMP = np.arange(1, 33, dtype=np.float32)
# Four key heads of 8 channels.
BY_CHANNEL = {
    f"{LAYER}.{part}_proj.kv_cache_{kind}": RAMP * factor
    for part, kind, factor in [("k", "scale", 1), ("k", "offset", -1), ("v", "scale", 2), ("v", "offset", 3)]
}


def by_head(heads=1, offset=0):
    values = {"scale": RAMP[:heads, None], "offset": np.full((heads, 1), offset, np.int8)}
    return {f"{LAYER}.fa_{part}.{kind}": x for part in "qkv" for kind, x in values.items()}


@pytest.fixture
def write(tmp_path):
    """Opens a ModelSlim checkpoint of just these tensors. A tensor that is None is only described."""

    def opened(tensors, **settings):
        is_by_head = any(".fa_" in name for name in tensors)
        description = {"fa_quant_type": "FAKQuant"} if is_by_head else {"kv_cache_type": "C8"}
        description |= dict.fromkeys(tensors, "FAQuant" if is_by_head else "C8") | settings
        arrays = {name: x for name, x in tensors.items() if x is not None} | {"model.norm.weight": RAMP}
        return save(tmp_path, {"quant_model_description.json": description}, arrays)

    return opened


def save(folder: Path, documents, arrays):
    for name, document in documents.items():
        (folder / name).write_text(json.dumps(document))
    (folder / "model.safetensors").write_bytes(serialise(arrays))
    return Checkpoint.open(folder)


@pytest.fixture
def notes(caplog, monkeypatch):
    cache._note.cache_clear()
    monkeypatch.setattr(cache.logger, "propagate", True)
    caplog.set_level(logging.INFO, "dlpatch")
    return caplog


@pytest.mark.parametrize(
    ("rank", "ranks", "heads"),
    [(0, 1, [0, 1, 2, 3]), (1, 2, [2, 3]), (3, 4, [3]), (4, 8, [2]), (5, 8, [2]), (6, 8, [3])],
)
def test_a_rank_gets_the_scales_of_its_heads(write, rank, ranks, heads):
    scales, offsets = write(BY_CHANNEL).cache.layers[1].on_rank(rank, ranks).by_channel(len(heads), 8, 8)
    own = torch.tensor(RAMP).view(4, 8)[heads]
    assert torch.equal(scales, torch.stack([own, 2 * own]))
    assert torch.equal(offsets, torch.stack([-own, 3 * own]))
    scales, _ = write(by_head(4)).cache.layers[1].on_rank(rank, ranks).by_channel(len(heads), 8, 8)
    assert scales[0].tolist() == [[head + 1] * 8 for head in heads]


def test_narrow_values_are_padded_so_that_zeros_stay_zeros(write):
    narrow = {name: x[:16] if "v_proj" in name else x for name, x in BY_CHANNEL.items()}
    scales, offsets = write(narrow).cache.layers[1].by_channel(4, 8, 4)
    assert scales[1, 1].tolist() == [10, 12, 14, 16, 1, 1, 1, 1]
    assert offsets[1, 1].tolist() == [15, 18, 21, 24, 0, 0, 0, 0]


def test_scales_under_a_fused_projection_are_found(write):
    fused = {name.replace("self_attn", "self_attention.query_key_value"): x for name, x in BY_CHANNEL.items()}
    checkpoint = write(fused, kv_quant_type="C8")
    assert checkpoint.cache.layers.keys() == {1} and checkpoint.read_apart == fused.keys()


@pytest.mark.parametrize(
    ("tensors", "settings", "error", "words"),
    [
        (BY_CHANNEL, {"kv_cache_type": "C4"}, UnsupportedError, "kv_cache_type C4"),
        (BY_CHANNEL, {"kv_cache_type": None}, CheckpointError, "but no kv_cache_type"),
        (BY_CHANNEL, {"fa_quant_type": "FAQuant"}, CheckpointError, "fa_quant_type, but no scales"),
        (BY_CHANNEL, {SCALE: "C4"}, UnsupportedError, f"C4 for {SCALE}"),
        (BY_CHANNEL | {SCALE: None}, {}, CheckpointError, f"{SCALE}, which is in none of the files"),
        ({SCALE: RAMP}, {}, CheckpointError, f"{SCALE} has no v scale"),
        (BY_CHANNEL | {SCALE: RAMP[:24]}, {}, CheckpointError, f"model.safetensors, {SCALE} has 24 values"),
        (BY_CHANNEL | {SCALE: RAMP - 1}, {}, CheckpointError, "not positive"),
        (BY_CHANNEL | {SCALE: RAMP * np.inf}, {}, CheckpointError, "not finite"),
        ({name: x / 2 for name, x in BY_CHANNEL.items()}, {}, CheckpointError, "not whole numbers"),
        (BY_CHANNEL | {SCALE.replace("attn", "attn.1"): RAMP}, {}, UnsupportedError, "more than one"),
        (by_head(4), {f"{LAYER}.quant_type": "INT4"}, UnsupportedError, "the scheme INT4"),
        (by_head(4), {f"{LAYER}.indexer.quant_type": "INT4"}, UnsupportedError, "indexer"),
    ],
)
def test_a_fault_is_named(write, tensors, settings, error, words):
    with pytest.raises(error, match=re.escape(words)):
        write(tensors, **settings).cache.layers[1].by_channel(4, 8, 8)


def test_a_latent_takes_one_scale_and_no_offset(write):
    assert write(by_head()).cache.layers[1].of_latent().tolist() == [1]
    for tensors, words in (
        (BY_CHANNEL, "latent attention"),
        (by_head(2), "one scale"),
        (by_head(1, 3), "an offset"),
    ):
        with pytest.raises((CheckpointError, UnsupportedError), match=words):
            write(tensors).cache.layers[1].of_latent()


@pytest.mark.parametrize(
    ("scheme", "is_int8"),
    [("INT8", True), ("Q_INT8_DYNAMIC_KV_INT8", True), ("Q_FP8_DYNAMIC_KV_FP8", False), ("FP8", False)],
)
def test_scales_for_fp8_are_never_taken_for_int8(write, notes, scheme, is_int8):
    checkpoint = write(by_head(), **{f"{LAYER}.quant_type": scheme})
    assert bool(checkpoint.cache.layers) == is_int8 and checkpoint.read_apart == by_head().keys()
    assert (f"{scheme} for attention has no effect" in notes.text) != is_int8


def test_a_drafters_own_first_layer_does_not_stand_for_the_models(write, notes):
    checkpoint = write({name.replace("model.", "mtp."): x for name, x in BY_CHANNEL.items()})
    assert not checkpoint.cache.layers and "no effect" in notes.text


def test_fp8_scales_load_with_one_note(tmp_path, notes):
    config, weights, *_ = QUANTISED["compressed_tensors"]()
    config["quantization_config"]["kv_cache_scheme"] = {"num_bits": 8, "type": "float", "strategy": "tensor"}
    scales = {f"{LAYER}.{name}": RAMP[:1] for name in ("k_scale", "v_scale", "k_proj.output_scale")}
    for _ in range(2):
        checkpoint = save(tmp_path, {"config.json": config}, weights | scales)
    assert not checkpoint.cache.layers and checkpoint.read_apart == scales.keys()
    assert sum("have no effect" in record.getMessage() for record in set(notes.records)) == 1


def test_an_update_may_not_change_the_scales(write):
    checkpoint = write(BY_CHANNEL)
    assert list(checkpoint.gather([(SCALE, torch.tensor(RAMP))])) == []
    with pytest.raises(UnsupportedError, match=f"changes {SCALE}"):
        list(checkpoint.gather([(SCALE, torch.tensor(RAMP + 1))]))


@pytest.mark.parametrize(
    ("name", "layers"), [("by_channel_in_one_layer", {1}), ("latent_with_mtp", {0, 1, 2})]
)
def test_layers_may_differ(name, layers):
    folder = custom_checkpoint(name, *INT8_CACHES[name]())
    assert Checkpoint.open(Path(folder)).cache.layers.keys() == layers


@pytest.mark.parametrize(
    ("schemes", "layers"),
    [
        ({}, None),
        ({"1.self_attn.indexer.wq_b.weight": "W8A8_MXFP8", "1.self_attn.quant_type": "INT8_DYNAMIC"}, None),
        ({"5.self_attn.indexer.quant_type": "INT8_DYNAMIC", "6.self_attn.indexer.quant_type": "FP8"}, {5}),
        ({"5.self_attn.indexer.quant_type": "QK_INT8_DYNAMIC"}, {5}),
        ({"73.self_attn.indexer.wq_b_weight": "W8A8_MXFP8"}, {73}),
        ({"5.self_attn.indexer.wq_b_weight": "FLOAT"}, set()),
    ],
)
def test_a_description_may_single_out_the_indexers_that_round(schemes, layers):
    settings = {f"model.layers.{key}": scheme for key, scheme in schemes.items()}
    description = Description(
        "modelslim", settings | {"indexer_quant_type": "INT8_DYNAMIC"}, "description.json"
    )
    assert cache.int8_indexers(description) == layers
