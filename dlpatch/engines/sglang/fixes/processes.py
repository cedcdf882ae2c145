"""Keeps the ranks off the network, and ends SGLang's processes with their server. All are on one host."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

from dlpatch.engines.sglang.pack import pack
from dlpatch.engines.shared.resources import loopback
from dlpatch.engines.shared.resources.orphans import declare_exit_with_parent

_BOOTSTRAP = "sglang.srt.distributed.bootstrap"
_CHOOSES_LOOPBACK = "SGLang keeps the groups of one host on loopback."

declare_exit_with_parent(pack)
loopback.declare_store_on_loopback(pack)


def _users_rendezvous() -> str:
    return os.environ.get("SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE", "")


@pack.wrap(
    f"{_BOOTSTRAP}:_resolve_dist_init_method",
    reason="The ranks meet on the server's own address, which is often every interface.",
    remove_when=_CHOOSES_LOOPBACK,
)
def rendezvous_on_loopback(original: Callable[..., str], **kwargs: Any) -> str:
    method = original(**kwargs)
    return method if _users_rendezvous() else loopback.rendezvous(method)


@pack.wrap(
    f"{_BOOTSTRAP}:init_parallel_runtime",
    reason="The groups of the ranks listen on the machine's own address. Under torchrun, they wait for a "
    "store that nobody serves.",
    remove_when=_CHOOSES_LOOPBACK,
)
def ranks_on_loopback(original: Callable[..., None], **kwargs: Any) -> None:
    with loopback.one_host(launcher_has_store=bool(_users_rendezvous())):
        original(**kwargs)
