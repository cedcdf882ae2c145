"""Checks and fits vLLM's configuration for decode context parallelism. This module does not import vLLM."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, NoReturn

from dlpatch.engines.shared.releases import is_installed
from dlpatch.engines.vllm.pack import pack
from dlpatch.engines.vllm.support import SUPPORT

if TYPE_CHECKING:
    from vllm.config import ParallelConfig, VllmConfig

__all__ = ["CONTEXT_PARALLELISM", "check_blocks", "check_config", "fit_config", "refuse"]

CONTEXT_PARALLELISM = pack.feature("decode context parallelism", code=[f"{__package__}.binding"])
_LEAVE_OUT = "Leave out `decode_context_parallel_size`."


def refuse(what: str, remedy: str = _LEAVE_OUT) -> NoReturn:
    SUPPORT.refuse(f"decode context parallelism {what}", remedy)


def check_config(config: VllmConfig) -> None:
    parallel, speculation = config.parallel_config, config.speculative_config
    if parallel.decode_context_parallel_size == 1:
        return
    if is_installed("vllm", "<0.36"):
        refuse("before vLLM 0.36", f"Upgrade vLLM, or {_LEAVE_OUT.lower()}")
    CONTEXT_PARALLELISM.require()
    others = {
        "a KV connector": config.kv_transfer_config,
        "KV cache offloading": config.cache_config.kv_offloading_size,
        "dual-batch overlap": parallel.enable_dbo,
        "DFlash": speculation and speculation.method == "dflash",
        "an encoder-decoder model": config.model_config.is_encoder_decoder,
    }
    for name in filter(others.get, others):
        refuse(f"with {name}")
    if os.environ.get("VLLM_DCP_Q_REPLICATE", "0") != "0":
        refuse("with replicated queries", "Unset VLLM_DCP_Q_REPLICATE.")


def fit_config(config: VllmConfig) -> None:
    parallel = config.parallel_config
    if parallel.decode_context_parallel_size == 1:
        return
    # GLM-5 switches this on by itself. The ranks gather their queries instead.
    vars(parallel)["dcp_q_replicate"] = False
    # vLLM reads the older name only beside a KV connector.
    if parallel.dcp_kv_cache_interleave_size > 1:
        parallel.cp_kv_cache_interleave_size = parallel.dcp_kv_cache_interleave_size
    check_blocks(config.cache_config.block_size, parallel)


def check_blocks(block_size: int, parallel: ParallelConfig) -> None:
    run = parallel.cp_kv_cache_interleave_size
    if run < 1 or block_size % run:
        refuse(
            f"with runs of {run} tokens in blocks of {block_size}",
            f"Choose a `cp_kv_cache_interleave_size` that divides {block_size}.",
        )
