"""The scheduler's half of the connector: which requests hand over a cache, and which wait for one."""

from __future__ import annotations

import hashlib
import secrets
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import chain, count
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from pydantic import ValidationError
from vllm.v1.request import RequestStatus

from dlpatch.engines.shared.transfer import client
from dlpatch.engines.shared.transfer.messages import Address, Ticket
from dlpatch.engines.vllm.disaggregation.orders import Notice, Offer, Order, Orders
from dlpatch.engines.vllm.disaggregation.proxy import Proxy, Tell
from dlpatch.engines.vllm.groups.specs import keeps_all_tokens
from dlpatch.env import logger

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.kv_cache_interface import KVCacheConfig
    from vllm.v1.request import Request

__all__ = ["Scheduling"]

_ENDED_WELL = (RequestStatus.FINISHED_LENGTH_CAPPED, RequestStatus.FINISHED_STOPPED)


class _Handing(NamedTuple):
    tokens: int
    prompt: str
    tell: Tell


class Scheduling:
    """The cache of all tokens of a prompt but the last one moves. The decode node samples every token."""

    def __init__(self, config: VllmConfig, planned: KVCacheConfig, proxy: Proxy) -> None:
        self._config, self._planned, self._proxy = config, planned, proxy
        #: Empty on a node that serves no cache.
        self.ranks: list[list[Address]] = []
        self._serials, self._orders = count(), Orders()
        self._handing: dict[str, _Handing] = {}
        #: The notices that were not used yet, and the offers whose blocks are on their way.
        self._notices: dict[str, Future[Notice]] = {}
        self._fetching: dict[str, Offer] = {}
        self._releases = ThreadPoolExecutor(4, "dlpatch-cache-release")

    def admit(self, request: Request) -> None:
        params = request.kv_transfer_params
        if not isinstance(params, dict):
            return
        if params.get("do_remote_prefill"):
            self._await_notice(request, params)
        elif params.get("do_remote_decode"):
            self._begin_prefill(request, params)

    def missing_tokens(self, request: Request, cached: int) -> int | None:
        """Returns None while the prefill goes on. The request takes no blocks until then."""
        if (awaited := self._notices.get(request.request_id)) is None:
            return 0
        if not awaited.done():
            return None
        notice, tokens = awaited.result(), request.num_prompt_tokens - 1
        if _can_move(request) and (
            notice.failure or (notice.offer and notice.offer.remote_num_tokens == tokens)
        ):
            return int(max(tokens - cached, 0))
        _prefills_here(request, "no cache is on offer that is of use to it")
        self._drop_notice(request)
        return 0

    def begin_fetch(self, request: Request, tables: tuple[list[int], ...], missing: int) -> None:
        """An offer is used once. A request that fails or is preempted later computes its own cache."""
        if not missing:
            self._drop_notice(request)
            return
        notice = self._notices.pop(request.request_id).result()
        if (offer := notice.offer) is None:
            self._orders.failures[request.request_id] = notice.failure
            return
        stop = request.num_prompt_tokens - 1
        ticket = Ticket(offer.remote_serial, offer.remote_secret, _prompt_hash(request))
        self._fetching[request.request_id] = offer
        self._orders.orders.append(Order(request.request_id, ticket, tables, stop - missing, stop, offer))

    def end_fetches(self, requests: Iterable[str]) -> None:
        for offer in filter(None, (self._fetching.pop(request, None) for request in requests)):
            self._release_unless_shared(offer)

    def finish(self, request: Request, tables: tuple[list[int], ...]) -> tuple[bool, dict[str, Any] | None]:
        """Returns whether the blocks are to be held, and the `kv_transfer_params` of the answer."""
        self._drop_notice(request)
        if (handing := self._handing.pop(request.request_id, None)) is None:
            return False, None
        if request.status not in _ENDED_WELL:
            return False, handing.tell(Notice(failure="the prefill was cancelled, or has failed"))
        ticket = Ticket(next(self._serials), secrets.token_hex(32), handing.prompt)
        self._orders.orders.append(Order(request.request_id, ticket, tables, 0, handing.tokens))
        return True, handing.tell(Notice(Offer(self.ranks, ticket.serial, ticket.secret, handing.tokens)))

    def take_orders(self) -> Orders:
        orders, self._orders = self._orders, Orders()
        return orders

    def _begin_prefill(self, request: Request, params: dict[str, Any]) -> None:
        prompt = _prompt_hash(request)
        if (tell := self._proxy.announce(request.request_id, params, prompt)) is None:
            return
        if not (self.ranks and _can_move(request)):
            tell(Notice())
            return
        self._handing[request.request_id] = _Handing(request.num_prompt_tokens - 1, prompt, tell)
        if not all(map(keeps_all_tokens, self._planned.kv_cache_groups)):
            self._stop_before_last_token(request)

    def _await_notice(self, request: Request, params: dict[str, Any]) -> None:
        if not self._config.kv_transfer_config.is_kv_consumer:
            _prefills_here(request, "this node's `kv_role` takes no cache")
            return
        try:
            awaited = self._proxy.expect(request.request_id, params, _prompt_hash(request))
        except ValidationError:
            _prefills_here(request, "its `kv_transfer_params` are not those of this connector's proxies")
        else:
            self._notices[request.request_id] = awaited

    def _drop_notice(self, request: Request) -> None:
        if (awaited := self._notices.pop(request.request_id, None)) is None:
            return
        if not awaited.done():
            awaited.add_done_callback(lambda late: self._release(late.result().offer))
        elif offer := awaited.result().offer:
            self._release_unless_shared(offer)

    def _release_unless_shared(self, offer: Offer) -> None:
        """A proxy gives one offer to all choices and prompts of a request."""
        waiting = (each.result().offer for each in self._notices.values() if each.done())
        if offer not in chain(self._fetching.values(), waiting):
            self._release(offer)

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

    def _release(self, offer: Offer | None) -> None:
        if offer:
            ticket = Ticket(offer.remote_serial, offer.remote_secret, "")
            self._releases.submit(client.release, offer.remote_ranks, ticket)


def _prefills_here(request: Request, reason: str) -> None:
    logger.warning("The request %s prefills here, because %s.", request.request_id, reason)


def _can_move(request: Request) -> bool:
    last = request.num_prompt_tokens - 1
    ends_in_media = any(
        item.mm_position.offset + item.mm_position.length > last for item in request.mm_features
    )
    return last > 0 and not (ends_in_media or request.skip_reading_external_kv or request.resumable)


def _prompt_hash(request: Request) -> str:
    tokens = request.num_prompt_tokens - 1
    media = [(item.identifier, item.mm_position.offset) for item in request.mm_features]
    adapter = request.lora_request and request.lora_request.lora_name
    whole = hashlib.sha256(repr((media, adapter, request.cache_salt)).encode())
    whole.update(np.asarray(request.all_token_ids[:tokens], "<i8").data)
    if tokens and request.prompt_embeds is not None:
        whole.update(request.prompt_embeds[:tokens].contiguous().view(torch.uint8).numpy().data)
    return whole.hexdigest()
