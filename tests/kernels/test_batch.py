"""A batch pads, copies and moves itself. A new field survives that, or is refused by name."""

from dataclasses import dataclass, field

import pytest
import torch

from dlpatch.errors import DlpatchError
from dlpatch.kernels import contracts as ops
from dlpatch.kernels.batch import Batch, Spare, rows
from dlpatch.kernels.conformance import saved
from dlpatch.kernels.conformance.call import Call, copy_to
from dlpatch.kernels.decode_graphs import DecodeGraphs
from dlpatch.kernels.dispatch import Dispatcher, Switches
from dlpatch.kernels.limits import Limits
from tests.kernels.planted import RerunGraph

SPARE = Spare(block=9, block_size=4)
CACHE_SPEC = ops.CacheSpec(dtype=torch.float32, kv_heads=1, head_dim=1)


@dataclass(eq=False)
class WithAdapters(Batch):
    adapter_ids: torch.Tensor | None = field(default=None, metadata=rows(lambda spare: -1))


@dataclass(eq=False)
class WithUndeclaredAdapters(Batch):
    adapter_ids: torch.Tensor | None = None


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


def decode(adapter_ids, kind=WithAdapters):
    """A decode step in which sequence i writes the first slot of block i."""
    count = len(adapter_ids)
    blocks = torch.arange(count, dtype=torch.int32)
    return kind([1] * count, [1] * count, blocks[:, None], blocks * 4, adapter_ids=ints(adapter_ids))


def graphs_of(forward):
    return DecodeGraphs(forward, RerunGraph, max_batch=4, max_blocks=2, block_size=4, spare_block=9)


def test_padding_decodes_one_token_in_the_spare_block():
    padded = WithAdapters([2], [6], ints([[3, 5]]), ints([20, 21]), adapter_ids=ints([7])).padded(3, SPARE)
    assert (padded.query_lens, padded.kv_lens, padded.query_starts) == ([2, 1, 1], [6, 1, 1], [0, 2, 3, 4])
    assert padded.block_table.tolist() == [[3, 5], [9, 9], [9, 9]]
    assert (padded.slots.tolist(), padded.adapter_ids.tolist()) == ([20, 21, 36, 36], [7, -1, -1])
    with pytest.raises(DlpatchError, match="3 sequences cannot be padded to 2"):
        padded.padded(2, SPARE)


@pytest.mark.parametrize("kind", [WithAdapters, WithUndeclaredAdapters])
@pytest.mark.parametrize("copy", [Batch.to, copy_to])
def test_a_copy_has_the_new_field_and_shares_nothing(kind, copy):
    batch = decode([7, 8], kind)
    batch.memo["derived"] = 1
    copied = copy(batch, "cpu")
    batch.adapter_ids.zero_()
    assert (copied.adapter_ids.tolist(), copied.memo) == ([7, 8], {})
    assert copy(batch, "meta").adapter_ids.is_meta


def test_a_new_field_reaches_every_replay():
    graphs = graphs_of(lambda batch: batch.adapter_ids + batch.adapter_ids.min())
    steps = [[1, 2, 3, 4], [5, 6, 7], [4, 3, 2, 1], [7, 8, 9]]
    expected = [[2, 3, 4, 5], [4, 5, 6], [5, 4, 3, 2], [6, 7, 8]]
    assert [graphs(decode(ids)).tolist() for ids in steps] == expected


def test_a_field_that_does_not_say_how_it_is_padded_is_refused():
    batch = decode([7], WithUndeclaredAdapters)
    for pad in (lambda: batch.padded(2, SPARE), lambda: graphs_of(lambda batch: batch.slots)(batch)):
        with pytest.raises(DlpatchError, match=r"WithUndeclaredAdapters\.adapter_ids does not say"):
            pad()


@pytest.mark.parametrize("first", [0, 1])
def test_a_field_that_only_some_steps_have_is_refused(first):
    steps = [decode([7]), decode([7]).replace(adapter_ids=None)]
    graphs = graphs_of(lambda batch: batch.slots)
    graphs(steps[first])
    with pytest.raises(DlpatchError, match="adapter_ids"):
        graphs(steps[1 - first])


def test_a_new_field_reaches_the_reference_in_a_live_comparison(tmp_path, monkeypatch):
    received = []

    def record(self, key, value, key_cache, value_cache, batch):
        received.append(batch.adapter_ids)

    monkeypatch.setattr(ops.CacheWrite, "__call__", record)
    dispatcher = Dispatcher(
        "acme", [type("Kernel", (ops.CacheWrite,), {})], Limits(), Switches(compare=tmp_path)
    )
    write = dispatcher.build(ops.CacheWrite, CACHE_SPEC)
    write(*torch.ones(2, 1, 1, 1), *torch.zeros(2, 3, 4, 1, 1), decode([7]))
    assert [ids.tolist() for ids in received] == [[7], [7]]


def test_a_saved_field_opens_where_it_is_known_and_is_refused_elsewhere(tmp_path, monkeypatch):
    path = tmp_path / "call.safetensors"
    saved.save(Call(ops.CacheWrite, CACHE_SPEC, {"batch": decode([7, 8])}), "token_major", path)
    with pytest.raises(DlpatchError, match="has 8 fields, and this release knows 7"):
        saved.load(path, "token_major")
    monkeypatch.setattr(saved, "Batch", WithAdapters)
    assert saved.load(path, "token_major").arguments["batch"].adapter_ids.tolist() == [7, 8]


def test_further_groups_are_padded_and_copied_with_the_first():
    def grouped(lengths, first_slot):
        count, slots = len(lengths), torch.arange(first_slot, first_slot + len(lengths), dtype=torch.int32)
        batch = Batch([1] * count, lengths, slots[:, None], slots)
        batch.add_group(block_table=slots[:, None] + 10, slots=slots + 10)
        batch.add_group(
            block_table=slots.new_empty(count, 0), state_reads=slots + 20, state_writes=slots + 30
        )
        return batch

    spare = Spare(block=0, block_size=16)
    static = grouped([3], 1).new_static(3, 4, spare)
    static.copy_from(grouped([5, 6, 7], 1), spare)
    static.copy_from(grouped([8, 9], 5), spare)
    for batch in (static, grouped([8, 9], 5).padded(3, spare)):
        assert batch.group(1).block_table[:, 0].tolist() == [15, 16, 0]
        assert batch.group(2).state_reads.tolist() == [25, 26, 0]
        assert batch.group(2).state_writes.tolist() == [35, 36, 0]
        assert batch.group(2).device_kv_lens.tolist() == list(batch.group(2).kv_lens) == [8, 9, 1]
