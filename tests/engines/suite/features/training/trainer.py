"""The test's own process as a trainer, which sends tensors to a server."""

import base64
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import timedelta
from multiprocessing.reduction import ForkingPickler

import torch
from torch import distributed

from tests.engines.guarantees.fuzzing import client
from tests.engines.harness.running.network import free_port

GROUP = "trainer"
_PATIENCE = timedelta(seconds=120)


def post(server, path, body=None):
    reply = client.send(server.url, path, {} if body is None else body)
    assert reply.status == 200, reply
    return reply


@contextmanager
def sharing_by_name():
    """By default torch passes a file descriptor, which only a related process may take."""
    before = torch.multiprocessing.get_sharing_strategy()
    torch.multiprocessing.set_sharing_strategy("file_system")
    try:
        yield
    finally:
        torch.multiprocessing.set_sharing_strategy(before)


def serialised(value):
    return base64.b64encode(ForkingPickler.dumps(value)).decode()


@contextmanager
def group_with(server):
    """Joins the server's ranks in a group. Yields `send(tensors, **fields)`, which broadcasts a bucket."""
    port, size = free_port(), server.options.ranks + 1
    place = {"master_address": "127.0.0.1", "master_port": port, "rank_offset": 1, "world_size": size}
    with ThreadPoolExecutor(1) as caller:
        body = place | {"group_name": GROUP, "backend": "gloo"}
        joined = caller.submit(post, server, "/init_weights_update_group", body)
        store, *_ = next(distributed.rendezvous(f"tcp://127.0.0.1:{port}", 0, size, timeout=_PATIENCE))
        group, _ = distributed.distributed_c10d._new_process_group_helper(
            size, 0, [], "gloo", distributed.PrefixStore(GROUP, store), GROUP, timeout=_PATIENCE
        )
        joined.result()

        def send(tensors, **fields):
            body = {
                "names": [name for name, _ in tensors],
                "dtypes": [str(x.dtype).removeprefix("torch.") for _, x in tensors],
                "shapes": [list(x.shape) for _, x in tensors],
            }
            body |= {"group_name": GROUP, **fields}
            loaded = caller.submit(post, server, "/update_weights_from_distributed", body)
            for _, x in tensors:
                group.broadcast(x, 0).wait()
            loaded.result()

        try:
            yield send
        finally:
            distributed.distributed_c10d._world.pg_names.pop(group)
            distributed.distributed_c10d._unregister_process_group(GROUP)
        post(server, "/destroy_weights_update_group", {"group_name": GROUP})
