"""One request's blocks in one rank's caches and states."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from dlpatch.engines.shared.transfer.shares import Form
from dlpatch.kernels.limits import CacheLayout
from dlpatch.kernels.state import as_stored
from dlpatch.kernels.transfer import upload

__all__ = ["Blocks", "Part", "Region", "Span", "paged_region"]

#: After each call, a transfer's thread waits for the model's thread to let go of the interpreter.
_BATCH_BYTES = 32 << 20


@dataclass(frozen=True)
class Region:
    """A contiguous tensor whose first axis is the block, or a recurrent state's slot."""

    tensor: Tensor
    #: Which of a request's block tables addresses it.
    table: int = 0
    #: The axis that tensor parallelism splits.
    axis: int = 1
    #: The widths of the stretches of that axis, if each is split on its own.
    segments: tuple[int, ...] = ()

    @cached_property
    def form(self) -> Form:
        dtype, shape, axis = self.tensor.dtype, tuple(self.tensor.shape), self.axis
        return Form(str(dtype), shape[1:axis], self.segments or (shape[axis],), shape[axis + 1 :])

    @cached_property
    def array(self) -> Any:
        """The bytes of a tensor of the host, with the split axis third of four."""
        outer = math.prod(self.form.outer)
        flat = self.tensor.view(-1).view(torch.uint8).numpy()
        return flat.reshape(len(self.tensor), outer, self.tensor.shape[self.axis], -1)


def paged_region(cache: Tensor, layout: CacheLayout, table: int = 0) -> Region:
    """Returns the region of a paged cache. Ranks split it by head, wherever the layout keeps those."""
    stored = as_stored(cache, layout)
    return Region(stored, table, axis=2 if stored is cache else 1)


class Span(NamedTuple):
    """The blocks at the places `first`, `first + 1` and so on of a request's block table."""

    first: int
    ids: Sequence[int]


class Part(NamedTuple):
    """The indices from `start` to `stop` of a region's split axis, in the blocks from place `first` on."""

    region: str
    first: int
    blocks: int
    start: int
    stop: int


@dataclass(frozen=True)
class Blocks:
    """A request's blocks. The methods that touch a device belong on the thread that runs the model."""

    regions: Mapping[str, Region]
    spans: Sequence[Span]

    @property
    def on_host(self) -> bool:
        return all(region.tensor.is_cpu for region in self.regions.values())

    def has(self, part: Part) -> bool:
        if (region := self.regions.get(part.region)) is None:
            return False
        first, ids = self.spans[region.table]
        has_places = first <= part.first < part.first + part.blocks <= first + len(ids)
        return has_places and 0 <= part.start < part.stop <= sum(region.form.segments)

    def is_whole(self, part: Part) -> bool:
        return part.stop - part.start == sum(self.regions[part.region].form.segments)

    def is_contiguous(self, part: Part) -> bool:
        """Tells whether the part is one stretch of memory in each block, so that it moves without a copy."""
        return self.is_whole(part) or math.prod(self.regions[part.region].form.outer) == 1

    def batches(self, parts: Sequence[Part]) -> Iterator[slice]:
        """Cuts the parts into runs that move in one call. Both ends cut them alike."""
        begin = size = 0
        for end, part in enumerate(parts, 1):
            if (size := size + self.size(part)) >= _BATCH_BYTES or end == len(parts):
                yield slice(begin, end)
                begin, size = end, 0

    def memory(self, part: Part) -> Iterator[memoryview]:
        """Yields the memory of a contiguous part. Neighbouring blocks of a whole one are joined."""
        array, ids = self.regions[part.region].array, self._ids(part)
        if not self.is_whole(part):
            yield from (array[block, 0, part.start : part.stop].reshape(-1).data for block in ids)
            return
        view, size, begin = array.reshape(-1).data, array[0].size, 0
        for index, block in enumerate(ids):
            if index + 1 == len(ids) or ids[index + 1] != block + 1:
                yield view[ids[begin] * size : (block + 1) * size]
                begin = index + 1

    def gather(self, part: Part) -> memoryview:
        array = self.regions[part.region].array[self._ids(part), :, part.start : part.stop]
        return np.ascontiguousarray(array).reshape(-1).data

    def size(self, part: Part) -> int:
        _, outer, _, inner = self.regions[part.region].array.shape
        return int(part.blocks * outer * (part.stop - part.start) * inner)

    def scatter(self, part: Part, values: memoryview) -> None:
        array = self.regions[part.region].array
        shaped = np.frombuffer(values, np.uint8).reshape(part.blocks, array.shape[1], -1, array.shape[3])
        array[self._ids(part), :, part.start : part.stop] = shaped

    def host_copy(self) -> Blocks:
        indices = self._indices()
        return self._with([r.tensor.index_select(0, indices[r.table]).cpu() for r in self.regions.values()])

    def host_room(self) -> Blocks:
        """Returns empty memory on the host for as many blocks."""
        return self._with(
            [
                r.tensor.new_empty(len(self.spans[r.table].ids), *r.tensor.shape[1:], device="cpu")
                for r in self.regions.values()
            ]
        )

    def fill_from(self, room: Blocks) -> Iterator[int]:
        """Copies a filled `host_room` here, a region at a time. It yields the bytes of each."""
        indices = self._indices()
        for name, region in self.regions.items():
            arrived = room.regions[name].tensor
            with torch.inference_mode():
                region.tensor.index_copy_(0, indices[region.table], upload(arrived, region.tensor.device))
            yield arrived.nbytes

    def _ids(self, part: Part) -> list[int]:
        first, ids = self.spans[self.regions[part.region].table]
        return list(ids[part.first - first :][: part.blocks])

    def _indices(self) -> list[Tensor]:
        device = next(iter(self.regions.values())).tensor.device
        return [upload(list(span.ids), device, torch.int64) for span in self.spans]

    def _with(self, tensors: Sequence[Tensor]) -> Blocks:
        pairs = zip(self.regions.items(), tensors, strict=True)
        regions = {name: replace(region, tensor=tensor) for (name, region), tensor in pairs}
        return Blocks(regions, [Span(first, range(len(ids))) for first, ids in self.spans])
