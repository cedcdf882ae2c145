"""A tied config is untied only for a checkpoint that holds another head."""

from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import save_file

from dlpatch.engines.shared.weights.heads import untie_own_head

EMBEDDING = torch.randn(5000, 4, generator=torch.Generator().manual_seed(0))
HEADS = {
    "none": None,
    "a copy": EMBEDDING.clone(),
    "a copy in 16 bits": EMBEDDING.bfloat16(),
    "another last row": torch.cat([EMBEDDING[:-1], torch.ones(1, 4)]),
    "another size": EMBEDDING[:4096].clone(),
}
WRITERS = {
    "safetensors": save_file,
    "bin": torch.save,
    "old.bin": lambda tensors, path: torch.save(tensors, path, _use_new_zipfile_serialization=False),
}


@pytest.mark.parametrize("suffix", WRITERS)
@pytest.mark.parametrize("head", HEADS)
def test_only_another_head_unties(tmp_path, suffix, head):
    shards = [{"model.embed_tokens.weight": EMBEDDING}]
    if HEADS[head] is not None:
        shards.append({"lm_head.weight": HEADS[head]})
    files = [str(tmp_path / f"{index}.{suffix}") for index in range(len(shards))]
    for tensors, file in zip(shards, files, strict=True):
        WRITERS[suffix](tensors, file)
    text = SimpleNamespace(tie_word_embeddings=True, to_dict=dict)
    config = SimpleNamespace(tie_word_embeddings=True, text_config=text)
    is_own = head.startswith("another")
    assert untie_own_head(config, lambda: files) is is_own
    assert config.tie_word_embeddings is text.tie_word_embeddings is (not is_own)


def test_the_files_of_an_untied_model_are_not_looked_for():
    assert not untie_own_head(SimpleNamespace(tie_word_embeddings=False), pytest.fail)
