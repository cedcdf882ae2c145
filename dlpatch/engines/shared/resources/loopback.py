"""Keeps the sockets of ranks that share a host on loopback. They accept anyone, and some unpickle."""

from __future__ import annotations

import errno
import ipaddress
import os
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from urllib.parse import urlsplit

from dlpatch.engines.shared.overrides import overridden_variables
from dlpatch.packs.pack import Pack

__all__ = ["ADDRESS", "declare_store_on_loopback", "free_port", "is_loopback", "one_host", "rendezvous"]

ADDRESS = "127.0.0.1"
# The first parameters of torch's TCPStore. It is native, so it has no signature to bind.
_STORE_PARAMETERS = ("host_name", "port", "world_size", "is_master", "timeout", "wait_for_workers")


def is_loopback(host: str) -> bool:
    """Resolves no name: a machine's own name may mean loopback to it, and another address to its peers."""
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind((ADDRESS, 0))
        return int(probe.getsockname()[1])


def rendezvous(init_method: str) -> str:
    """Returns an `init_method` of torch.distributed, moved to loopback if it names a host."""
    url = urlsplit(init_method)
    if url.scheme != "tcp" or is_loopback(url.hostname or ""):
        return init_method
    return url._replace(netloc=f"{ADDRESS}:{url.port}").geturl()


@contextmanager
def one_host(*, launcher_has_store: bool = False, **variables: str) -> Iterator[None]:
    """Sets the environment in which ranks on this host make their groups, with further `variables`.

    It ends with the block, because a later group may be with a trainer on another machine.
    """
    # gloo listens on the address of the machine's name, unless it is given an interface.
    changes: dict[str, str | None] = {"GLOO_SOCKET_IFNAME": os.environ.get("GLOO_SOCKET_IFNAME") or "lo"}
    if not launcher_has_store:
        # torchrun sets it. No rank would then serve the engine's store, and all would wait for it.
        changes["TORCHELASTIC_USE_AGENT_STORE"] = None
    with overridden_variables(changes | variables):
        yield


def declare_store_on_loopback(pack: Pack) -> None:
    """Adds the patch `store_on_loopback` to an adapter's pack."""
    pack.wrap(
        "torch.distributed:TCPStore.__init__",
        reason="torch's store listens on every interface, even when its address is loopback.",
        remove_when="TCPStore binds the address that it is given.",
    )(store_on_loopback)


def store_on_loopback(original: Callable[..., None], self: Any, *args: Any, **kwargs: Any) -> None:
    given = dict(zip(_STORE_PARAMETERS, args, strict=False)) | kwargs
    if (
        len(args) <= len(_STORE_PARAMETERS)
        and given.get("is_master")
        and given.get("master_listen_fd") is None
        and is_loopback(given["host_name"])
        and (listener := _listen(given["host_name"], given["port"]))
    ):
        # The store closes the socket.
        given.update(port=listener.getsockname()[1], master_listen_fd=listener.detach())
        original(self, **given)
    else:
        original(self, *args, **kwargs)


def _listen(host: str, port: int) -> socket.socket | None:
    """Returns None if the port is taken. torch then shares a store of this process, or raises its error."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, backlog=socket.SOMAXCONN)
    except OSError as error:
        if error.errno != errno.EADDRINUSE:
            raise
        return None
