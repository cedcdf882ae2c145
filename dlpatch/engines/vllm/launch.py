"""What only the process that launches vLLM knows, kept in the configuration for the workers."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

from dlpatch.engines.shared.resources.loopback import is_loopback

if TYPE_CHECKING:
    from vllm.config import VllmConfig

__all__ = ["THREADS_SET_BY_VLLM", "notes"]

#: Newer releases set this beside an OMP_NUM_THREADS of their own.
THREADS_SET_BY_VLLM = "VLLM_OMP_NUM_THREADS_SET_BY_VLLM"


def notes(config: VllmConfig) -> dict[str, Any]:
    """Returns the notes. The first call takes them, and must come before vLLM starts a process."""
    parallel = config.parallel_config
    is_on_one_host = is_loopback(parallel.data_parallel_master_ip)
    taken = {
        # Each data-parallel engine of a dense model is later told that it is alone.
        "local_engines": parallel.data_parallel_size if is_on_one_host else parallel.data_parallel_size_local,
        # vLLM later sets the variable for its workers.
        "chose_threads": bool(os.environ.get("OMP_NUM_THREADS")) and THREADS_SET_BY_VLLM not in os.environ,
    }
    if not isinstance(config.additional_config, dict):
        return taken
    config.additional_config = {"dlpatch": taken} | config.additional_config
    kept: dict[str, Any] = config.additional_config["dlpatch"]
    return kept
