"""A checkpoint may keep the indexers of the layers that reuse another's choice."""

from types import SimpleNamespace

from dlpatch.engines.shared.weights.spare import needed

USED = ["model.layers.0.self_attn.indexer.wk.weight", "model.layers.1.self_attn.o_proj.weight"]


def test_a_whole_indexer_may_be_spare_but_not_a_part_of_one_or_all_of_them():
    whole, part = "model.layers.1.self_attn.indexer.wk.weight", "model.layers.0.self_attn.indexer.wq_b.weight"
    assert needed([whole, part], USED, SimpleNamespace(), has_other_ranks=False) == [part]
    assert needed([whole], USED[1:], SimpleNamespace(), has_other_ranks=False) == [whole]
