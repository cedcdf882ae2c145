"""What the scheduler's half of the connector tells the workers, and what it tells the other node."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Annotated

from pydantic import Field
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorHandshakeMetadata,
    KVConnectorMetadata,
)

from dlpatch.engines.shared.transfer.messages import Address, Ticket

__all__ = ["Listening", "Notice", "Offer", "Order", "Orders"]

_FewOrMany = Field(min_length=1, max_length=1024)


@dataclass
class Listening(KVConnectorHandshakeMetadata):
    host: str
    port: int


@dataclass(frozen=True)
class Offer:
    """The `kv_transfer_params` of a prefill node's answer. A proxy passes them to the decode node."""

    #: The addresses of the ranks, for each pipeline stage.
    remote_ranks: Annotated[list[Annotated[list[Address], _FewOrMany]], _FewOrMany]
    remote_serial: int
    remote_secret: str
    remote_num_tokens: int


@dataclass(frozen=True)
class Notice:
    """How a prefill has ended. With neither an offer nor a failure, its cache cannot move."""

    offer: Offer | None = None
    failure: str = ""


@dataclass(frozen=True)
class Order:
    """The blocks of the tokens from `start` to `stop`, to hold, or to fetch as `offer` says."""

    request: str
    ticket: Ticket
    #: The request's block table in each cache group.
    tables: tuple[list[int], ...]
    start: int
    stop: int
    offer: Offer | None = None


@dataclass
class Orders(KVConnectorMetadata):
    orders: list[Order] = field(default_factory=list)
    #: Why no offer came, for each request that waited in vain. Only a worker can report a failed load.
    failures: dict[str, str] = field(default_factory=dict)
