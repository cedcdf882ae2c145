"""How the time and the memory of single ops grow with the context, in bfloat16."""

import ctypes
import re
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from dlpatch.kernels import contracts as ops
from dlpatch.kernels.inputs import Inputs
from dlpatch.kernels.limits import Limits
from dlpatch.vendors.cpu.kernels import KERNELS

SHORT, LONG = 4096, 32768
DTYPE, BLOCK_SIZE = torch.bfloat16, 64
# Those of Qwen3.5-9B, of a Mamba2 layer of the same width, and of DeepSeek-V3.2.
RECURRENT = {
    ops.CausalConv1d: ops.ConvSpec(dtype=DTYPE, channels=8192, width=4),
    ops.GatedDelta: ops.GatedDeltaSpec(dtype=DTYPE, key_heads=16, value_heads=32, key_dim=128, value_dim=128),
    ops.SelectiveScan: ops.ScanSpec(dtype=DTYPE, heads=64, head_dim=64, groups=8, state_size=128),
}
INDEX = ops.IndexSpec(dtype=DTYPE, heads=64, head_dim=128, top_k=2048)
LATENT = {"dtype": DTYPE, "heads": 128, "latent_dim": 512, "rope_dim": 64, "scale": 0.07}
_BY_TOKEN = {"x", "query", "key", "value", "dt", "beta", "b", "c"}


def _native(contract: Any, spec: Any) -> Any:
    return next(kernel for kernel in KERNELS if kernel.name == contract.name)(spec, Limits())


def _least_seconds(calls: Sequence[Callable[[], Any]], rounds: int) -> list[float]:
    """Takes the calls in turn, so that a slow moment of the machine is shared."""

    def seconds(call: Callable[[], Any]) -> float:
        start = time.perf_counter()
        call()
        return time.perf_counter() - start

    return [min(own) for own in zip(*([seconds(call) for call in calls] for _ in range(rounds)), strict=True)]


def _peak_bytes() -> int:
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def _bytes_beside_result(call: Callable[[], Tensor]) -> int:
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before, result = _peak_bytes(), call()
    return max(0, _peak_bytes() - before - result.nbytes)


def _prompt(contract: Any, spec: Any, tokens: int) -> dict[str, Any]:
    """Returns the arguments for one new sequence, which repeats the tokens of the op's trial."""
    make = Inputs(DTYPE, Limits())
    _, arguments, _ = next(contract.trial(make, spec))
    order, slot = torch.arange(tokens) % len(arguments["batch"].slots), torch.ones(1, dtype=torch.int32)
    batch = make.batch([(0, tokens)], BLOCK_SIZE).replace(state_reads=slot, state_writes=slot)
    return {name: x[order] if name in _BY_TOKEN else x for name, x in arguments.items()} | {"batch": batch}


def recurrent_prefill(rounds: int) -> None:
    print(f"Prefill on {torch.get_num_threads()} threads. A linear op has a time ratio of {LONG // SHORT}.")
    print(f"{'op':<18}{'ms at 4k':>10}{'ms at 32k':>11}{'ratio':>7}   MiB beside the result at 4k, 32k")
    for contract, spec in RECURRENT.items():
        calls = [partial(_native(contract, spec), **_prompt(contract, spec, n)) for n in (SHORT, LONG)]
        memory = ", ".join(f"{_bytes_beside_result(call) / 2**20:.1f}" for call in calls)
        short, long = _least_seconds(calls, rounds)
        print(f"{contract.name:<18}{1e3 * short:>10.1f}{1e3 * long:>11.1f}{long / short:>7.2f}   {memory}")


def _decode_parts(context: int) -> dict[str, Callable[[], Any]]:
    make = Inputs(DTYPE, Limits())
    batch = make.batch([(context - 1, 1)], BLOCK_SIZE)
    keys, *caches = (make.cache(batch, BLOCK_SIZE, 1, dim) for dim in (INDEX.head_dim, 512, 64))
    write = _native(ops.IndexCacheWrite, ops.IndexCacheSpec(dtype=DTYPE, head_dim=INDEX.head_dim))
    query, weights = make.normal(1, INDEX.heads, INDEX.head_dim), make.normal(1, INDEX.heads)
    choose = partial(_native(ops.IndexTopK, INDEX), query, weights, keys, batch)
    queries = [make.normal(1, LATENT["heads"], cache.shape[-1]) for cache in caches]
    sparse = _native(ops.SparseLatentAttention, ops.SparseLatentAttentionSpec(top_k=INDEX.top_k, **LATENT))
    dense = _native(ops.LatentAttention, ops.LatentAttentionSpec(**LATENT))
    return {
        "index_cache_write": partial(write, make.normal(1, INDEX.head_dim), keys, batch),
        "index_top_k": choose,
        "sparse_latent_attention": partial(sparse, *queries, *caches, choose(), batch),
        "latent_attention (dense)": partial(dense, *queries, *caches, batch),
    }


def sparse_decode(rounds: int) -> None:
    print("\nOne token of a sparse layer. Only the indexer should grow, and by no more than the context.")
    print(f"{'op':<26}{'ms at 4k':>10}{'ms at 32k':>11}{'ratio':>7}")
    parts = [_decode_parts(context) for context in (SHORT, LONG)]
    for name in parts[0]:
        short, long = _least_seconds([each[name] for each in parts], 10 * rounds)
        print(f"{name:<26}{1e3 * short:>10.3f}{1e3 * long:>11.3f}{long / short:>7.2f}")
