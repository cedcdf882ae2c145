"""Keeps the ranks of one host off the network, and ends SGLang's processes with their server."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any
from urllib.parse import urlsplit

from dlpatch.engines.sglang.pack import pack
from dlpatch.engines.shared.resources import loopback
from dlpatch.engines.shared.resources.orphans import declare_exit_with_parent

_BOOTSTRAP = "sglang.srt.distributed.bootstrap"
_CHOOSES_LOOPBACK = "SGLang keeps the groups of one host on loopback."

declare_exit_with_parent(pack)
loopback.declare_store_on_loopback(pack)


def _users_rendezvous() -> str:
    return os.environ.get("SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE", "")


def _may_span_hosts() -> bool:
    """Says whether the ranks were told to meet at an address that another machine can reach."""
    from sglang.srt.runtime_context import get_parallel

    ranks = get_parallel()
    host = urlsplit(_users_rendezvous() or f"tcp://{ranks.dist_init_addr or loopback.ADDRESS}").hostname
    is_on_ray = "ray" in sys.modules and sys.modules["ray"].is_initialized()
    return bool(ranks.nnodes > 1 or is_on_ray) and not loopback.is_loopback(host or "")


@pack.wrap(
    f"{_BOOTSTRAP}:_resolve_dist_init_method",
    reason="The ranks meet on the server's own address, which is often every interface.",
    remove_when=_CHOOSES_LOOPBACK,
)
def rendezvous_on_loopback(original: Callable[..., str], **kwargs: Any) -> str:
    method = original(**kwargs)
    return method if _users_rendezvous() or _may_span_hosts() else loopback.rendezvous(method)


@pack.wrap(
    f"{_BOOTSTRAP}:init_parallel_runtime",
    reason="The groups of the ranks listen on the machine's own address. Under torchrun, they wait for a "
    "store that nobody serves.",
    remove_when=_CHOOSES_LOOPBACK,
)
def ranks_on_loopback(original: Callable[..., None], **kwargs: Any) -> None:
    one_host = loopback.one_host(launcher_has_store=bool(_users_rendezvous()))
    with nullcontext() if _may_span_hosts() else one_host:
        original(**kwargs)
