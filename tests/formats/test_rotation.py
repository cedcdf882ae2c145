"""A drafter's weights beside a rotated checkpoint."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import save

from dlpatch.checkpoints.checkpoint import Checkpoint
from dlpatch.checkpoints.rotation import Rotation
from dlpatch.errors import CheckpointError, UnsupportedError
from tests.engines.harness.models import custom_checkpoint
from tests.engines.harness.models.architectures import HIDDEN, qwen3
from tests.engines.harness.models.quantised import QUANTISED
from tests.engines.harness.models.quantised.rotated import ROTATION, rotate, with_rotation_files

FC = {"fc.weight": torch.randn(8, 3 * HIDDEN, generator=torch.Generator().manual_seed(0))}


@pytest.fixture(scope="module")
def floats():
    return {name: torch.tensor(weight) for name, weight in qwen3()[1].items()}


@pytest.fixture(scope="module")
def bare():
    return custom_checkpoint("rotated", *replace(QUANTISED["modelslim"], model=lambda: rotate(*qwen3()))())


@pytest.fixture(scope="module")
def folder(bare, floats):
    return Path(with_rotation_files(bare, floats["model.norm.weight"].numpy()))


def turned(folder, weights):
    rotation = Rotation(Checkpoint.open(folder), lambda name: (folder / name).read_bytes())
    return dict(rotation.turn(weights.items()))


@pytest.mark.parametrize("norms", [[], ["input_norm"], ["fc_norm.2", "fc_norm.0", "fc_norm.1"]])
def test_a_drafter_reads_from_rotated_states_what_it_read_from_the_float_ones(folder, norms):
    def read(weights, states):
        if norms:
            parts = zip(sorted(norms), states.flatten().chunk(len(norms)), strict=True)
            states = torch.cat([x / x.norm() * weights[f"{name}.weight"] for name, x in parts])
        return weights["fc.weight"] @ states.flatten()

    weights = FC | {f"{name}.weight": torch.rand(3 * HIDDEN // len(norms)) for name in norms}
    states = torch.randn(3, HIDDEN)
    result = read(turned(folder, weights), states @ torch.tensor(ROTATION))
    torch.testing.assert_close(result, read(weights, states), atol=1e-3, rtol=0)


def test_a_drafter_gets_the_float_embedding_and_head_unless_it_has_its_own(folder, floats):
    own = {
        "embed_tokens.weight": floats["model.embed_tokens.weight"],
        "lm_head.weight": floats["lm_head.weight"],
    }
    given, kept = turned(folder, FC), turned(folder, FC | own)
    for name, weight in own.items():
        torch.testing.assert_close(given[name], weight, atol=0.01, rtol=0.01)
        assert kept[name] is weight


def test_a_head_that_cannot_be_restored_is_announced(bare, caplog):
    assert "lm_head.weight" in turned(Path(with_rotation_files(bare)), FC)
    assert "Fewer drafts may be accepted" in caplog.text


@pytest.mark.parametrize("weights", [{}, {"fc.weight": FC["fc.weight"].to(torch.int8)}])
def test_a_drafter_without_a_float_fc_is_refused(folder, weights):
    with pytest.raises(UnsupportedError, match=r"no float fc\.weight"):
        turned(folder, weights)


@pytest.mark.parametrize(
    ("content", "fault"),
    [
        (None, "is not in the checkpoint's folder"),
        (b"cut short", "cannot be read"),
        (save({"global_rotation": 2 * torch.eye(HIDDEN)}), "is no orthogonal matrix"),
        (save({"global_rotation": torch.eye(100)}), "has 100 rows"),
    ],
    ids=["missing", "damaged", "stretching", "size"],
)
def test_a_bad_rotation_is_named(folder, content, fault):
    with pytest.raises(CheckpointError, match=rf"\(optional/quarot\.safetensors\) {fault}"):
        list(Rotation(Checkpoint.open(folder), lambda name: content).turn(FC.items()))


def test_the_model_does_not_get_the_drafters_matrix(folder):
    assert not list(Checkpoint.open(folder).gather([("rot.weight", torch.eye(HIDDEN))]))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"is_rot_used": True}, r"no square matrix rot\.weight"),
        ({"metadata": {"quarot": {}}}, "metadata.quarot"),
    ],
)
def test_a_missing_matrix_and_rotations_at_run_time_are_refused(bare, tmp_path, settings, message):
    path = shutil.copytree(bare, tmp_path / "model") / "quant_model_description.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))
    with pytest.raises(UnsupportedError, match=message):
        Checkpoint.open(path.parent)
