import shutil
import zlib

import pytest
import torch
from safetensors.torch import save_file

from dlpatch.checkpoints.fingerprint import fingerprint

WEIGHTS = {"big": torch.arange(100_000.0), "norm": torch.ones(8), "empty": torch.ones(0)}


def saved(folder, *shards, config='{"a": 1, "b": 2}', pickled=False):
    folder.mkdir()
    (folder / "config.json").write_bytes(config.encode())
    for number, shard in enumerate(shards):
        name = f"pytorch_model{number}.bin" if pickled else f"{number}.safetensors"
        (torch.save if pickled else save_file)(shard, folder / name)
    return folder


@pytest.mark.parametrize("pickled", [False, True])
@pytest.mark.parametrize("tuned", ["big", "norm"])
def test_a_copy_agrees_and_a_fine_tune_of_one_tensor_does_not(tmp_path, tuned, pickled):
    base = saved(tmp_path / "base", WEIGHTS, pickled=pickled)
    other = saved(tmp_path / "tuned", WEIGHTS | {tuned: WEIGHTS[tuned] * 1.001}, pickled=pickled)
    assert fingerprint(shutil.copytree(base, tmp_path / "copy")) == fingerprint(base) != fingerprint(other)


def test_the_config_counts_but_its_spelling_and_the_sharding_do_not(tmp_path):
    base = fingerprint(saved(tmp_path / "base", WEIGHTS))
    shards = [{name: tensor} for name, tensor in reversed(WEIGHTS.items())]
    assert fingerprint(saved(tmp_path / "same", *shards, config='\ufeff{"b": 2,\r\n"a": 1}')) == base
    assert fingerprint(saved(tmp_path / "other", WEIGHTS, config='{"a": 1, "b": 3}')) != base


@pytest.mark.parametrize("place", [0, 700_000, -1])
def test_one_value_counts_also_when_it_changes_in_place(tmp_path, place):
    weights = {"big": torch.arange(3_000_000.0)}
    base = fingerprint(folder := saved(tmp_path / "base", weights))
    weights["big"][place] += 1
    save_file(weights, folder / "0.safetensors")
    assert fingerprint(folder) != base


def test_a_file_is_read_once_unless_nothing_can_be_kept(tmp_path, monkeypatch):
    base, reads = fingerprint(folder := saved(tmp_path / "base", WEIGHTS)), []
    crc32 = zlib.crc32
    monkeypatch.setattr(zlib, "crc32", lambda *arguments: reads.append(1) or crc32(*arguments))
    assert fingerprint(folder) == base and not reads
    monkeypatch.setenv("XDG_CACHE_HOME", str(folder / "config.json"))
    assert fingerprint(folder) == base and reads
