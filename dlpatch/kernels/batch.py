"""One step's metadata, in the same form for every engine and vendor."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate
from typing import Any

import torch


@dataclass(eq=False)
class Batch:
    """Sequences whose new tokens lie end to end. Prefills and decodes may come in any order.

    Lengths live on the host, so that no kernel has to wait for the device to learn them.
    """

    #: New tokens of each sequence, at least one.
    query_lens: Sequence[int]
    #: Tokens of each sequence in the cache, this step's included.
    kv_lens: Sequence[int]
    #: [sequences, blocks], int32, on the device. Entries that hold no visible token may be anything.
    block_table: torch.Tensor
    #: [tokens], int32, on the device: block * block_size + offset. All in range; only padding repeats one.
    slots: torch.Tensor
    #: The batch of a graph: its tensors keep their address, and `kv_lens` changes before each replay.
    static: bool = False
    #: For kernels, to derive something once a step instead of once a layer.
    memo: dict[Any, Any] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.query_lens)

    @cached_property
    def is_decode(self) -> bool:
        """Every sequence has one new token."""
        return self.slots.shape[0] == len(self)

    @cached_property
    def is_fresh(self) -> bool:
        """No sequence has history, so attention need not read the cache."""
        return not self.static and list(self.query_lens) == list(self.kv_lens)

    @cached_property
    def mixes_cached_prefill(self) -> bool:
        """The batch breaks the limit `cached_prefill_runs_alone`."""
        lengths = zip(self.query_lens, self.kv_lens, strict=True)
        return len(self) > 1 and any(1 < new < total for new, total in lengths)

    @cached_property
    def query_starts(self) -> list[int]:
        """Each sequence's first row, then the number of tokens."""
        return list(accumulate(self.query_lens, initial=0))

    @cached_property
    def device_query_starts(self) -> torch.Tensor:
        return self._to_device(self.query_starts)

    @cached_property
    def device_kv_lens(self) -> torch.Tensor:
        """`kv_lens` as int32 on the device. It is current at each replay of a graph."""
        return self._to_device(self.kv_lens)

    def _to_device(self, values: Sequence[int]) -> torch.Tensor:
        return self.stage(values).to(self.slots.device, non_blocking=True)

    def stage(self, values: Sequence[int]) -> torch.Tensor:
        """int32 on the host, pinned where there is a device: a copy from pageable memory waits for it."""
        return torch.tensor(values, dtype=torch.int32, device="cpu", pin_memory=not self.slots.is_cpu)
