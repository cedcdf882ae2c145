"""The protocol of `MooncakeLayerwiseConnector`, whose proxy calls the decode node first.

The decode node posts the prefill node's `kv_transfer_params` to the proxy's metaserver, which answers once
the prefill has ended. The proxy passes nothing back, so the prefill node brings the notice itself.
"""

from __future__ import annotations

import json
import re
import secrets
from concurrent import futures
from concurrent.futures import Future
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any

from pydantic import TypeAdapter, ValidationError
from vllm import envs

from dlpatch.engines.shared.transfer import link as links
from dlpatch.engines.shared.transfer.link import Link
from dlpatch.engines.shared.transfer.messages import Address
from dlpatch.engines.vllm.disaggregation.orders import Notice
from dlpatch.engines.vllm.disaggregation.proxy import (
    Listener,
    Proxy,
    Tell,
    call,
    in_background,
    ready,
    request_url,
)
from dlpatch.env import logger

if TYPE_CHECKING:
    from vllm.config import VllmConfig

__all__ = ["LayerwiseProxy"]

#: Under this key, the proxy lists the parameters of each prompt of a request that has several.
_BATCH = "batch_kv_transfer_params"
_CHOICE = re.compile(r"(\d+)_")


@dataclass(frozen=True)
class _Reader:
    """The prefill node's `kv_transfer_params`."""

    remote_host: str
    remote_port: int
    transfer_id: str


@dataclass(frozen=True)
class _Delivery:
    transfer_id: str
    notice: Notice


_READERS, _URLS = TypeAdapter(_Reader), TypeAdapter(str)


class LayerwiseProxy(Proxy):
    """A request that names no metaserver, or no reader, goes the way of a plain `Proxy`."""

    def __init__(self, config: VllmConfig) -> None:
        self._awaited: dict[str, Future[Notice]] = {}
        self._listener = Listener(self._receive) if config.kv_transfer_config.is_kv_consumer else None

    def announce(self, request: str, params: dict[str, Any], prompt: str) -> Tell | None:
        choice, name = _as_the_proxy_knows(request)
        batch = params.get(_BATCH)
        try:
            reader = _READERS.validate_python(batch.get(name) if isinstance(batch, dict) else params)
        except ValidationError:
            return super().announce(request, params, prompt)
        return None if choice else lambda notice: in_background(lambda: _deliver(reader, notice))

    def expect(self, request: str, params: dict[str, Any], prompt: str) -> Future[Notice]:
        if "metaserver" not in params:
            return super().expect(request, params, prompt)
        url, (choice, name) = _URLS.validate_python(params["metaserver"]), _as_the_proxy_knows(request)
        if choice:
            # The proxy keeps one set of parameters for each prompt.
            return ready(Notice())
        assert self._listener is not None
        reader = _Reader(*self._listener.address, secrets.token_hex(32))
        awaited = self._awaited[reader.transfer_id] = Future()
        in_background(lambda: self._order_prefill(url, name, reader, awaited))
        return awaited

    def close(self) -> None:
        if self._listener:
            self._listener.close()

    def _order_prefill(self, url: str, name: str, reader: _Reader, awaited: Future[Notice]) -> None:
        params = {"request_id": name, "do_remote_decode": True, "do_remote_prefill": False, **asdict(reader)}
        try:
            request_url(url, envs.VLLM_MOONCAKE_ABORT_REQUEST_TIMEOUT, json.dumps(params).encode())
        except OSError as error:
            failure = str(error)
        else:
            futures.wait([awaited], links.TIMEOUT)
            failure = f"no prefill node has called this one at {reader.remote_host}"
        self._settle(reader.transfer_id, Notice(failure=failure))

    def _receive(self, link: Link) -> None:
        delivery = link.hear(_Delivery)
        self._settle(delivery.transfer_id, delivery.notice)

    def _settle(self, transfer_id: str, notice: Notice) -> None:
        if awaited := self._awaited.pop(transfer_id, None):
            awaited.set_result(notice)


def _deliver(reader: _Reader, notice: Notice) -> None:
    try:
        with call(Address(reader.remote_host, reader.remote_port)) as link:
            link.say(_Delivery, _Delivery(reader.transfer_id, notice))
    except OSError as error:
        logger.warning("The decode node at %s was not told of its cache: %s.", reader.remote_host, error)


def _as_the_proxy_knows(request: str) -> tuple[int, str]:
    """Returns which choice of its prompt a request is, and its id without what the engine has added."""
    name = request if envs.VLLM_DISABLE_REQUEST_ID_RANDOMIZATION else request.rpartition("-")[0]
    choice = _CHOICE.match(name)
    return (int(choice[1]), name[choice.end() :]) if choice else (0, name)
