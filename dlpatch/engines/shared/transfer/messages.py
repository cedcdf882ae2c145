"""What two ranks say to each other. A connection carries one ticket.

The reader sends a `Call`. The owner replies with an `Answer`, which ends a release or a refusal. The reader
then sends the parts that it wants, hears that they are granted, and receives them. A last `Answer` says
whether the owner held the blocks until the end.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from dlpatch.engines.shared.transfer.link import TransferError
from dlpatch.engines.shared.transfer.shares import Form, Rank

__all__ = ["Address", "Answer", "Call", "Node", "Ticket"]


class Address(NamedTuple):
    host: str
    port: int


@dataclass(frozen=True)
class Ticket:
    """Names one prompt's blocks on their owner. Only a reader that knows the secret gets them."""

    serial: int
    secret: str
    #: A hash of all that the cache was computed from. Each node works it out from its own request.
    prompt: str


@dataclass(frozen=True)
class Node:
    """How one rank describes itself at the handshake."""

    #: What must be equal on both nodes, by a name for messages.
    traits: dict[str, str]
    rank: Rank
    forms: dict[str, Form]

    def require_fit(self, other: Node) -> None:
        """Raises `TransferError` unless the other's blocks mean the same here."""
        for trait, ours in self.traits.items():
            if (theirs := other.traits.get(trait)) != ours:
                raise TransferError(f"the nodes differ in their {trait}: {theirs} there, and {ours} here")
        for name, form in self.forms.items():
            found = other.forms.get(name, form)
            if not (form == found if self.rank.of == other.rank.of else form.matches(found)):
                raise TransferError(
                    f"the nodes differ in their block size, ranks or cache: {name} has blocks of "
                    f"{found} there, and of {form} here"
                )


@dataclass(frozen=True)
class Call:
    ticket: Ticket
    #: Whether the reader is done with the blocks, instead of asking for them.
    releases: bool = False


@dataclass(frozen=True)
class Answer:
    refusal: str = ""
    node: Node | None = None
