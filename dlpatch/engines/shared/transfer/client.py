"""The decode node's end: each rank fetches its share from the ranks that hold it."""

from __future__ import annotations

import socket
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import chain

import numpy as np

from dlpatch.engines.shared.transfer import link as links
from dlpatch.engines.shared.transfer.blocks import Blocks, Part
from dlpatch.engines.shared.transfer.link import Link, TransferError, Transport
from dlpatch.engines.shared.transfer.messages import Address, Answer, Call, Node, Ticket
from dlpatch.engines.shared.transfer.shares import overlaps, sources

__all__ = ["fetch", "release"]

#: The addresses of a node's ranks, for each pipeline stage.
Stages = Sequence[Sequence[Address]]


def fetch(into: Blocks, node: Node, stages: Stages, ticket: Ticket, transport: Transport) -> None:
    """Fills blocks in the host's memory. Raises `OSError` on failure, perhaps after writing a part."""
    missing = {
        name: np.ones(sum(region.form.segments), bool)
        for name, region in into.regions.items()
        if into.spans[region.table].ids
    }
    for stage in stages:
        for number in sources(node.rank, len(stage)):
            if any(each.any() for each in missing.values()):
                with _called(stage[number], Call(ticket)) as (link, answer):
                    if answer.node is None:
                        raise TransferError("the peer did not describe itself")
                    node.require_fit(answer.node)
                    _pull(link, into, list(_wanted(into, node, answer.node, missing)), transport)
    for name in (name for name, each in missing.items() if each.any()):
        raise TransferError(f"the nodes differ in their layers or drafter: nothing there stands for {name}")


def release(stages: Stages, ticket: Ticket) -> None:
    """Lets every rank free the blocks. One that misses this does so by itself, later."""
    for address in (address for stage in stages for address in stage):
        with suppress(OSError), _called(address, Call(ticket, releases=True)):
            pass


@contextmanager
def _called(address: Address, call: Call) -> Iterator[tuple[Link, Answer]]:
    try:
        connected = socket.create_connection(address, links.TIMEOUT)
    except (OverflowError, TypeError, ValueError) as error:
        raise TransferError(f"{address} is no address ({error})") from None
    with connected:
        link = Link(connected)
        link.say(Call, call)
        yield link, _granted(link)


def _granted(link: Link) -> Answer:
    answer = link.hear(Answer)
    if answer.refusal:
        raise TransferError(answer.refusal)
    return answer


def _wanted(
    into: Blocks, ours: Node, theirs: Node, missing: dict[str, np.ndarray]
) -> Iterator[tuple[Part, Part]]:
    """Yields each part as this rank and as the other names it, and strikes it off `missing`."""
    for name in (name for name in missing if name in theirs.forms):
        first, ids = into.spans[into.regions[name].table]
        for here, there, width in overlaps(ours.forms[name], ours.rank, theirs.forms[name], theirs.rank):
            if missing[name][here : here + width].any():
                missing[name][here : here + width] = False
                part = Part(name, first, len(ids), here, here + width)
                yield part, part._replace(start=there, stop=there + width)


def _pull(link: Link, into: Blocks, pairs: Sequence[tuple[Part, Part]], transport: Transport) -> None:
    link.say(list[Part], [theirs for _, theirs in pairs])
    _granted(link)
    parts = [ours for ours, _ in pairs]
    for batch in (parts[run] for run in into.batches(parts)):
        rooms = {p: np.empty(into.size(p), np.uint8).data for p in batch if not into.is_contiguous(p)}
        buffers = ([rooms[part]] if part in rooms else into.memory(part) for part in batch)
        transport.receive(link, chain.from_iterable(buffers))
        for part, values in rooms.items():
            into.scatter(part, values)
    _granted(link)
