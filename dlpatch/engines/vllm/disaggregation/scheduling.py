"""The scheduler's half of the connector: which requests hand over a cache, and which wait for one."""

from __future__ import annotations

import hashlib
import secrets
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from itertools import count
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from pydantic import TypeAdapter, ValidationError
from vllm.v1.request import RequestStatus

from dlpatch.engines.shared.transfer import client
from dlpatch.engines.shared.transfer.messages import Address, Ticket
from dlpatch.engines.vllm.disaggregation.orders import Offer, Order, Orders
from dlpatch.engines.vllm.groups.specs import keeps_all_tokens
from dlpatch.env import logger

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.kv_cache_interface import KVCacheConfig
    from vllm.v1.request import Request

__all__ = ["Scheduling"]

_OFFERS = TypeAdapter(Offer)
_ENDED_WELL = (RequestStatus.FINISHED_LENGTH_CAPPED, RequestStatus.FINISHED_STOPPED)


class Scheduling:
    """The cache of all tokens of a prompt but the last one moves. The decode node samples every token."""

    def __init__(self, config: VllmConfig, planned: KVCacheConfig) -> None:
        self._config, self._planned = config, planned
        #: Empty on a node that serves no cache.
        self.ranks: list[list[Address]] = []
        self._serials, self._orders = count(), Orders()
        #: How many tokens each request of a prefill hands over.
        self._handing: dict[str, int] = {}
        #: The offers that were not used yet, and those whose blocks are on their way.
        self._offers: dict[str, Offer] = {}
        self._fetching: dict[str, Offer] = {}
        self._releases = ThreadPoolExecutor(4, "dlpatch-cache-release")

    def admit(self, request: Request) -> None:
        params = request.kv_transfer_params
        if not isinstance(params, dict):
            return
        if params.get("do_remote_prefill"):
            self._accept_offer(request, params)
        elif params.get("do_remote_decode") and self.ranks and _can_move(request):
            self._handing[request.request_id] = request.num_prompt_tokens - 1
            if not all(map(keeps_all_tokens, self._planned.kv_cache_groups)):
                self._stop_before_last_token(request)

    def missing_tokens(self, request: Request, cached: int) -> int:
        offer = self._offers.get(request.request_id)
        return max(offer.remote_num_tokens - cached, 0) if offer else 0

    def begin_fetch(self, request: Request, tables: tuple[list[int], ...], missing: int) -> None:
        """An offer is used once. A request that fails or is preempted later computes its own cache."""
        if (offer := self._offers.pop(request.request_id, None)) is None:
            return
        if not missing:
            self._release(offer)
            return
        stop = offer.remote_num_tokens
        ticket = Ticket(offer.remote_serial, offer.remote_secret, _prompt_hash(request, stop))
        self._fetching[request.request_id] = offer
        self._orders.orders.append(Order(request.request_id, ticket, tables, stop - missing, stop, offer))

    def end_fetches(self, requests: Iterable[str]) -> None:
        for offer in filter(None, (self._fetching.pop(request, None) for request in requests)):
            self._release(offer)

    def finish(self, request: Request, tables: tuple[list[int], ...]) -> dict[str, Any] | None:
        """Returns the offer for the decode node, if the blocks are to be held."""
        if offer := self._offers.pop(request.request_id, None):
            self._release(offer)
        tokens = self._handing.pop(request.request_id, None)
        if tokens is None or request.status not in _ENDED_WELL:
            return None
        ticket = Ticket(next(self._serials), secrets.token_hex(32), _prompt_hash(request, tokens))
        self._orders.orders.append(Order(request.request_id, ticket, tables, 0, tokens))
        offer = Offer(self.ranks, ticket.serial, ticket.secret, tokens)
        return {"do_remote_prefill": True, "do_remote_decode": False, **asdict(offer)}

    def take_orders(self) -> Orders:
        orders, self._orders = self._orders, Orders()
        return orders

    def _accept_offer(self, request: Request, params: dict[str, Any]) -> None:
        try:
            offer = _OFFERS.validate_python(params)
        except ValidationError:
            reason = "its `kv_transfer_params` are not the answer of a prefill node under dlpatch"
        else:
            if not self._config.kv_transfer_config.is_kv_consumer:
                reason = "this node's `kv_role` takes no cache"
            elif _can_move(request) and offer.remote_num_tokens == request.num_prompt_tokens - 1:
                self._offers[request.request_id] = offer
                return
            else:
                reason = "the cache on offer is of no use to it"
                self._release(offer)
        logger.warning("The request %s prefills here, because %s.", request.request_id, reason)

    def _stop_before_last_token(self, request: Request) -> None:
        """A state cannot go back by a token, and a window has dropped a block that the last token needs."""
        request.max_tokens = 1
        request.num_prompt_tokens -= 1
        if request.prompt_token_ids is not None:
            # The choices of one request may share this list.
            request.prompt_token_ids = request.prompt_token_ids[:-1]
        if request.prompt_embeds is not None:
            request.prompt_embeds = request.prompt_embeds[:-1]
        del request._all_token_ids[-1]
        request.truncate_block_hashes(self._planned.hash_block_size, self._config.num_hash_lookahead_tokens)

    def _release(self, offer: Offer) -> None:
        ticket = Ticket(offer.remote_serial, offer.remote_secret, "")
        self._releases.submit(client.release, offer.remote_ranks, ticket)


def _can_move(request: Request) -> bool:
    last = request.num_prompt_tokens - 1
    ends_in_media = any(
        item.mm_position.offset + item.mm_position.length > last for item in request.mm_features
    )
    return last > 0 and not (ends_in_media or request.skip_reading_external_kv or request.resumable)


def _prompt_hash(request: Request, tokens: int) -> str:
    media = [(item.identifier, item.mm_position.offset) for item in request.mm_features]
    adapter = request.lora_request and request.lora_request.lora_name
    whole = hashlib.sha256(repr((media, adapter, request.cache_salt)).encode())
    whole.update(np.asarray(request.all_token_ids[:tokens], "<i8").data)
    if request.prompt_embeds is not None:
        whole.update(request.prompt_embeds[:tokens].contiguous().view(torch.uint8).numpy().data)
    return whole.hexdigest()
