"""The protocol of vLLM's `MooncakeConnector`, whose proxies may call both nodes at once.

The proxy gives both nodes a `transfer_id`, and tells the decode node where the prefill node's bootstrap
server is. That server is vLLM's own. It lists the address of each engine's `Board`.
"""

from __future__ import annotations

import json
import time
from concurrent.futures import Future
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from pydantic import TypeAdapter, ValidationError
from vllm import envs
from vllm.distributed.kv_transfer.kv_connector.v1.mooncake.mooncake_utils import (
    EngineEntry,
    MooncakeBootstrapServer,
)
from vllm.utils.network_utils import join_host_port, split_host_port

from dlpatch.engines.shared.resources.loopback import is_loopback
from dlpatch.engines.shared.transfer import link as links
from dlpatch.engines.shared.transfer.link import Link, TransferError
from dlpatch.engines.shared.transfer.messages import Address
from dlpatch.engines.vllm.disaggregation.board import Board, Progress, Question
from dlpatch.engines.vllm.disaggregation.orders import Notice
from dlpatch.engines.vllm.disaggregation.proxy import Listener, Proxy, Tell, call, in_background, request_url
from dlpatch.engines.vllm.disaggregation.settings import settings_of
from dlpatch.env import TRANSPORT_ADDRESS
from dlpatch.errors import ConfigurationError

if TYPE_CHECKING:
    from vllm.config import VllmConfig

__all__ = ["BootstrapProxy"]

#: How long an engine waits for the one that runs the bootstrap server, which may still load its weights.
_SECONDS_TO_REGISTER = 600


@dataclass(frozen=True)
class _Source:
    """The decode node's `kv_transfer_params`."""

    transfer_id: str
    remote_bootstrap_addr: str
    remote_engine_id: str | None = None


_SOURCES, _ENGINES = TypeAdapter(_Source), TypeAdapter(dict[int, EngineEntry])


class BootstrapProxy(Proxy):
    """A request without a `transfer_id` goes the way of a plain `Proxy`."""

    def __init__(self, config: VllmConfig) -> None:
        self._seconds = settings_of(config).hold_seconds
        self._board = Board(self._seconds)
        self._listener: Listener | None = None
        self._bootstrap: MooncakeBootstrapServer | None = None
        if config.kv_transfer_config.is_kv_producer:
            self._listener = Listener(self._answer)
            self._register(config, self._listener.address)

    def announce(self, request: str, params: dict[str, Any], prompt: str) -> Tell | None:
        if not isinstance(transfer_id := params.get("transfer_id"), str):
            return super().announce(request, params, prompt)
        return self._board.begin(transfer_id, prompt)

    def expect(self, request: str, params: dict[str, Any], prompt: str) -> Future[Notice]:
        if "remote_bootstrap_addr" not in params:
            return super().expect(request, params, prompt)
        source, awaited = _SOURCES.validate_python(params), Future[Notice]()
        in_background(lambda: awaited.set_result(self._notice_from(source, prompt)))
        return awaited

    def close(self) -> None:
        if self._bootstrap:
            self._bootstrap.shutdown()
        if self._listener:
            self._listener.close()

    def _answer(self, link: Link) -> None:
        link.say(Progress, self._board.ask(link.hear(Question)))

    def _notice_from(self, source: _Source, prompt: str) -> Notice:
        began = time.monotonic()
        try:
            boards = _boards(source)
            while time.monotonic() < began + envs.VLLM_MOONCAKE_ABORT_REQUEST_TIMEOUT:
                for board in boards:
                    with call(board) as link:
                        link.say(Question, Question(source.transfer_id, prompt, waits=board == boards[0]))
                        progress = link.hear(Progress)
                    if progress.notice:
                        return progress.notice
                    if progress.is_known:
                        boards = [board]
                        break
                else:
                    if time.monotonic() > began + self._seconds:
                        raise TransferError(f"no prefill node got this request in {self._seconds:g} seconds")
        except (OSError, UnicodeError) as error:
            return Notice(failure=str(error))
        return Notice(failure="the prefill took longer than VLLM_MOONCAKE_ABORT_REQUEST_TIMEOUT")

    def _register(self, config: VllmConfig, own: Address) -> None:
        (host, port), is_ours = _bootstrap_address(config, own.host)
        if is_ours:
            self._bootstrap = MooncakeBootstrapServer(host, port)
            try:
                self._bootstrap.start()
            except OSError as error:
                raise ConfigurationError(
                    f"The bootstrap server cannot listen at {host}, port {port}: {error}. "
                    "Give each prefill server of a host its own VLLM_MOONCAKE_BOOTSTRAP_PORT."
                ) from None
        entry = {"engine_id": config.kv_transfer_config.engine_id, "addr": join_host_port(*own)}
        entry |= {"dp_rank": config.parallel_config.data_parallel_index, "tp_rank": 0, "pp_rank": 0}
        url, deadline = (
            f"http://{join_host_port(host, port)}/register",
            time.monotonic() + _SECONDS_TO_REGISTER,
        )
        while True:
            try:
                request_url(url, links.TIMEOUT, json.dumps(entry).encode())
                return
            except TransferError as error:
                if not isinstance(error.__cause__, ConnectionRefusedError) or time.monotonic() > deadline:
                    raise ConfigurationError(
                        f"This engine cannot register with the bootstrap server: {error}. That server "
                        f"listens only on the {TRANSPORT_ADDRESS.name} of the first replica's host."
                    ) from None
            time.sleep(0.5)


def _bootstrap_address(config: VllmConfig, own_host: str) -> tuple[Address, bool]:
    """Returns where this engine registers, and whether it runs that server itself."""
    if given := settings_of(config).bootstrap_server_address:
        return Address(*split_host_port(given)), False
    parallel, port = config.parallel_config, envs.VLLM_MOONCAKE_BOOTSTRAP_PORT
    if parallel.local_engines_only:
        return Address(own_host, port), not parallel.data_parallel_rank_local
    if parallel.data_parallel_index == 0 or is_loopback(parallel.data_parallel_master_ip):
        return Address(own_host, port), parallel.data_parallel_index == 0
    return Address(parallel.data_parallel_master_ip, port), False


def _boards(source: _Source) -> list[Address]:
    """The named engine comes first. A proxy may name the wrong replica, or an id from before a restart."""
    listed = request_url(f"{source.remote_bootstrap_addr}/query", links.TIMEOUT)
    try:
        engines = _ENGINES.validate_json(listed).values()
        ordered = sorted(engines, key=lambda engine: engine.engine_id != source.remote_engine_id)
        boards = [Address(*split_host_port(engine.worker_addr[0][0])) for engine in ordered]
    except (ValidationError, ValueError, LookupError):
        boards = []
    if not boards:
        raise TransferError(f"{source.remote_bootstrap_addr} lists no prefill node that runs dlpatch")
    return boards
