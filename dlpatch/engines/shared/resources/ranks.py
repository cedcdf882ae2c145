"""Lets the ranks of an engine tell each other something, without the device."""

from __future__ import annotations

import json
from itertools import count
from typing import Any

from torch import distributed

__all__ = ["gather"]

_rounds = count()


def gather(value: object) -> list[Any]:
    """Returns every rank's `value`, as JSON gives it back. All ranks must call it equally often.

    It uses the store through which the ranks met. A collective would need a group on the host, which each
    engine names in its own way, or would cost the device a communicator.
    """
    text = json.dumps(value)
    if not (distributed.is_available() and distributed.is_initialized()):
        return [json.loads(text)]
    store, prefix = distributed.distributed_c10d._get_default_store(), f"dlpatch/{next(_rounds)}"
    store.set(f"{prefix}/{distributed.get_rank()}", text)
    return [json.loads(store.get(f"{prefix}/{rank}")) for rank in range(distributed.get_world_size())]
