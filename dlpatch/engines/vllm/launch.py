"""What only the process that launches vLLM knows, kept in the configuration for the workers."""

from __future__ import annotations

import os
import socket
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from dlpatch.engines.shared.resources.loopback import is_loopback
from dlpatch.errors import ConfigurationError

if TYPE_CHECKING:
    from vllm.config import VllmConfig

__all__ = ["THREADS_SET_BY_VLLM", "notes", "require_way_to_replicas"]

#: Newer releases set this beside an OMP_NUM_THREADS of their own.
THREADS_SET_BY_VLLM = "VLLM_OMP_NUM_THREADS_SET_BY_VLLM"


def notes(config: VllmConfig) -> dict[str, Any]:
    """Returns the notes. The first call takes them, and must come before vLLM starts a process."""
    parallel = config.parallel_config
    is_on_one_host = is_loopback(parallel.data_parallel_master_ip)
    taken: dict[str, Any] = {
        # Each data-parallel engine of a dense model is later told that it is alone.
        "local_engines": parallel.data_parallel_size if is_on_one_host else parallel.data_parallel_size_local,
        # vLLM later sets the variable for its workers.
        "chose_threads": bool(os.environ.get("OMP_NUM_THREADS")) and THREADS_SET_BY_VLLM not in os.environ,
    }
    if is_on_one_host and parallel.data_parallel_size > 1 and parallel.distributed_executor_backend == "ray":
        taken["loopback"] = _own_loopback()
    if not isinstance(config.additional_config, dict):
        return taken
    config.additional_config = {"dlpatch": taken} | config.additional_config
    kept: dict[str, Any] = config.additional_config["dlpatch"]
    return kept


def require_way_to_replicas(config: VllmConfig) -> None:
    """Raises `ConfigurationError` in a worker that would wait for ever on another host's loopback."""
    parallel, own = config.parallel_config, _own_loopback()
    # The replicas of a dense model never meet, and each is told that it is alone.
    if parallel.data_parallel_size > 1 and notes(config).get("loopback", own) != own:
        raise ConfigurationError(
            f"Ray has put a worker on another node, {socket.gethostname()}, but the replicas meet at "
            f"{parallel.data_parallel_master_ip}. Set `data_parallel_address` to the address of the node "
            "that runs vLLM, or use `--data-parallel-backend ray`."
        )


def _own_loopback() -> str:
    """Returns a name that is the same in the processes that share a loopback interface."""
    with suppress(OSError):
        return f"{socket.gethostname()} {os.readlink('/proc/self/ns/net')}"
    return socket.gethostname()
