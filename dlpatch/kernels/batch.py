"""One step's metadata, in the same form for every engine and vendor."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cache, cached_property
from itertools import accumulate
from typing import Any, cast

import torch
from torch.utils._pytree import tree_map_only

from dlpatch.errors import DlpatchError
from dlpatch.kernels.transfer import staged, upload

__all__ = ["Batch", "Spare", "rows"]


@dataclass(frozen=True)
class Spare:
    """The cache block that padding reads and writes. No sequence may own it, nor the state's slot 0."""

    block: int
    block_size: int


@dataclass(frozen=True)
class _Rows:
    padding: Callable[[Spare], int]
    block_columns: bool


def rows(padding: Callable[[Spare], int], *, block_columns: bool = False) -> dict[str, Any]:
    """Returns the metadata of a `Batch` field that has a row for each sequence, or for each token.

    `padding` gives the value of a padding row. `block_columns` says that there is a column for each block.
    """
    return {"rows": _Rows(padding, block_columns)}


@dataclass(eq=False)
class Batch:
    """The sequences of one step. Their new tokens lie end to end, prefills and decodes in any order.

    Lengths live on the host, so that no kernel has to wait for the device to learn them.

    Copies are made from the dataclass fields, so they keep a new field. Declare that field with `rows`,
    or padding refuses the batch. Put it last and give it a default, so that older saved calls still open.
    """

    #: New tokens of each sequence, at least one.
    query_lens: Sequence[int] = field(metadata=rows(lambda spare: 1))
    #: Tokens of each sequence in the cache, this step's included.
    kv_lens: Sequence[int] = field(metadata=rows(lambda spare: 1))
    #: [sequences, blocks], int32, on the device. Entries that hold no visible token may be anything.
    #: A group of recurrent states needs no columns.
    block_table: torch.Tensor = field(metadata=rows(lambda spare: spare.block, block_columns=True))
    #: [tokens], int32, on the device: block * block_size + offset. All in range; only padding repeats one.
    #: The adapter maps an engine's -1 to a slot of the spare block.
    slots: torch.Tensor = field(metadata=rows(lambda spare: spare.block * spare.block_size))
    #: The batch of a graph: its tensors keep their address, and `kv_lens` changes before each replay.
    static: bool = False
    #: For kernels, to derive something once a step instead of once a layer.
    memo: dict[Any, Any] = field(default_factory=dict)
    #: The same rows and lengths, as the model's further cache groups address them. See `add_group`.
    others: Sequence[Batch] = ()
    #: [sequences], int32, on the device: the slot of a recurrent state from which each row starts. A row
    #: without cached tokens starts from zeros, whatever its slot holds. Rows take effect in order, and one
    #: may read the slot that the row just before it writes: so drafts each leave a state of their own.
    state_reads: torch.Tensor | None = field(default=None, metadata=rows(lambda spare: 0))
    #: The slot that gets the state after each row's last token. Only padding repeats one.
    state_writes: torch.Tensor | None = field(default=None, metadata=rows(lambda spare: 0))
    #: [tokens, width], bool, on the device, for drafts that form a tree. `[t, d]` hides from token t the key
    #: that lies d places before it. The token attends as if its hidden keys were not in the sequence, so a
    #: window does not count them. It hides only keys that have been written, and never the token's own, the
    #: sequence's first or a place before that. As it counts back from each token, it also fits a decode with
    #: a row for each draft, which a graph can run.
    tree_mask: torch.Tensor | None = field(default=None, metadata=rows(lambda spare: 0))

    def __len__(self) -> int:
        return len(self.query_lens)

    def group(self, number: int) -> Batch:
        """Returns the batch of a cache group. This one is that of group 0."""
        return self.others[number - 1] if number else self

    def add_group(self, **changes: Any) -> Batch:
        """Adds the batch of a further cache group, which differs in these fields, and returns it."""
        self.others = (*self.others, self.derived(**{"state_reads": None, "state_writes": None, **changes}))
        return self.others[-1]

    def derived(self, **changes: Any) -> Batch:
        """Returns another view of this step. Unlike `replace`, it stays static, so a graph may make it."""
        other, known = object.__new__(type(self)), vars(self)
        kept = [*self.field_names(), "static"]
        if "query_lens" not in changes:
            kept += ["device_query_starts", *(() if "kv_lens" in changes else ["device_kv_lens"])]
        vars(other).update(
            {name: known[name] for name in kept if name in known}, memo={}, others=(), **changes
        )
        return other

    def by_token(self) -> Batch:
        """Returns this step as a decode, with a row for each token. Its keys must be in the cache."""
        if self.is_decode:
            return self
        if "by token" not in self.memo:
            self.memo["by token"] = self.derived(
                query_lens=[1] * len(self.positions),
                kv_lens=[position + 1 for position in self.positions],
                block_table=self.block_table[self.device_rows],
            )
        return cast(Batch, self.memo["by token"])

    @property
    def device_rows(self) -> torch.Tensor:
        """Holds each token's row, as int64 on the device. A graph may not ask for it."""
        if "rows" not in self.memo:
            rows = [row for row, new in enumerate(self.query_lens) for _ in range(new)]
            self.memo["rows"] = upload(rows, self.slots.device)
        return cast(torch.Tensor, self.memo["rows"])

    @property
    def device_positions(self) -> torch.Tensor:
        """Holds `positions` as int64 on the device. It is current at each replay of a graph."""
        if "positions" not in self.memo:
            own = self.device_kv_lens.long() - 1 if self.static else upload(self.positions, self.slots.device)
            self.memo["positions"] = own
        return cast(torch.Tensor, self.memo["positions"])

    @cached_property
    def positions(self) -> list[int]:
        """Lists the position of each token in its sequence."""
        lengths = zip(self.query_lens, self.kv_lens, strict=True)
        return [position for new, total in lengths for position in range(total - new, total)]

    @cached_property
    def is_decode(self) -> bool:
        """Says whether every sequence has one new token."""
        return self.slots.shape[0] == len(self)

    @cached_property
    def is_fresh(self) -> bool:
        """Says whether no sequence has cached tokens, so that attention need not read the cache."""
        return not self.static and list(self.query_lens) == list(self.kv_lens)

    @cached_property
    def mixes_cached_prefill(self) -> bool:
        """Says whether the batch breaks the limit `cached_prefill_runs_alone`."""
        lengths = zip(self.query_lens, self.kv_lens, strict=True)
        return len(self) > 1 and any(1 < new < total for new, total in lengths)

    @cached_property
    def query_starts(self) -> list[int]:
        """Lists each sequence's first row, then the number of tokens."""
        return list(accumulate(self.query_lens, initial=0))

    @cached_property
    def device_query_starts(self) -> torch.Tensor:
        return upload(self.query_starts, self.slots.device, torch.int32)

    @cached_property
    def device_kv_lens(self) -> torch.Tensor:
        """Holds `kv_lens` as int32 on the device. It is current at each replay of a graph."""
        return upload(self.kv_lens, self.slots.device, torch.int32)

    def stage(self, values: Sequence[int]) -> torch.Tensor:
        """Returns int32 on the host, pinned if there is a device, since other copies wait for the device."""
        return staged(values, self.slots.device, torch.int32)

    @classmethod
    def field_names(cls) -> list[str]:
        """Lists the fields that describe the step to an op. `static`, `memo` and `others` do not."""
        return list(_step_fields(cast(type, cls)))

    def replace(self, **changes: Any) -> Batch:
        """Returns a batch with these fields changed. It is static, or has further groups, only if asked."""
        return replace(self, **{"static": False, "memo": {}, "others": (), **changes})

    def map_tensors(self, function: Callable[[torch.Tensor], torch.Tensor]) -> Batch:
        """Returns a batch in which each tensor is replaced by what `function` gives for it."""
        values = {name: getattr(self, name) for name in self.field_names()}
        return self.replace(**tree_map_only(torch.Tensor, function, values))

    def to(self, device: torch.device | str) -> Batch:
        """Returns a copy on `device`, which shares no tensor with this batch."""
        return self.map_tensors(lambda tensor: tensor.to(device, copy=True))

    def padded(self, sequences: int, spare: Spare) -> Batch:
        """Returns a batch of that many sequences. Each added one decodes a token in the spare block."""
        extra = sequences - len(self)
        if extra < 0:
            raise DlpatchError(f"A batch of {len(self)} sequences cannot be padded to {sequences}.")
        values: dict[str, Any] = {}
        for name, value, layout in self._fields_with_rows():
            padding = layout.padding(spare)
            if isinstance(value, torch.Tensor):
                values[name] = torch.cat((value, value.new_full((extra, *value.shape[1:]), padding)))
            else:
                values[name] = [*value, *[padding] * extra]
        return self.replace(others=[other.padded(sequences, spare) for other in self.others], **values)

    def new_static(self, sequences: int, max_blocks: int, spare: Spare) -> Batch:
        """Returns a graph's decode batch with the fields of this one. It is all padding until `copy_from`."""
        values: dict[str, Any] = {}
        for name, value, layout in self._fields_with_rows():
            if isinstance(value, torch.Tensor):
                columns = (max_blocks,) if layout.block_columns and value.shape[1] else value.shape[1:]
                values[name] = value.new_full((sequences, *columns), layout.padding(spare))
            else:
                values[name] = [layout.padding(spare)] * sequences
        static = self.replace(static=True, **values)
        # These are made now, because a copy from the host cannot be captured.
        lengths = {name: getattr(static, name) for name in ("device_kv_lens", "device_query_starts")}
        static.others = [other.new_static(sequences, max_blocks, spare) for other in self.others]
        for other in static.others:
            vars(other).update(lengths)
        return static

    def copy_from(self, source: Batch, spare: Spare) -> None:
        """Fills this static batch with the decode step `source`, and pads the rest. No tensor moves."""
        for group, given in zip((self, *self.others), (source, *source.others), strict=True):
            group._copy_rows(given, spare)
        self.device_kv_lens.copy_(self.stage(self.kv_lens), non_blocking=True)

    def forget(self) -> None:
        """Drops what kernels have derived from this batch, in every group."""
        for group in (self, *self.others):
            group.memo.clear()

    def _copy_rows(self, source: Batch, spare: Spare) -> None:
        given = list(source._fields_with_rows())
        names, own_names = [name for name, *_ in given], [name for name, *_ in self._fields_with_rows()]
        if names != own_names:
            raise DlpatchError(
                f"This step's batch has the fields {names}, but its graph was made for {own_names}. "
                "Give every decode step the same fields."
            )
        used, extra = len(source), len(self) - len(source)
        blocks = -(-max(source.kv_lens) // spare.block_size)
        for name, value, layout in given:
            if not isinstance(value, torch.Tensor):
                setattr(self, name, [*value, *[layout.padding(spare)] * extra])
                continue
            # A graph's table is as wide as the longest context, and most of it is not read.
            columns = (slice(blocks),) if layout.block_columns else ()
            target = getattr(self, name)
            target[(slice(used), *columns)] = value[:, :blocks] if columns else value
            if extra:
                target[(slice(used, None), *columns)].fill_(layout.padding(spare))

    def _fields_with_rows(self) -> Iterator[tuple[str, Any, _Rows]]:
        for name, layout in _step_fields(cast(type, type(self))).items():
            value = getattr(self, name)
            if value is None:
                continue
            if layout is None:
                raise DlpatchError(
                    f"The field {type(self).__name__}.{name} does not say how it is padded. "
                    "Declare it with field(metadata=rows(...))."
                )
            yield name, value, layout


@cache
def _step_fields(batch_class: type) -> dict[str, _Rows | None]:
    declared = {each.name: each.metadata.get("rows") for each in fields(batch_class)}
    return {name: layout for name, layout in declared.items() if name not in ("static", "memo", "others")}
