"""Gives layers attention that spans the ranks, in place of the ops that they ask for."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn, TypeVar, cast

import torch
from torch import Tensor

from dlpatch.engines.shared.context import Context
from dlpatch.engines.shared.shards.steps import Peers, gathered, runs_of, with_whole_blocks
from dlpatch.kernels import contracts, state
from dlpatch.kernels.batch import Batch
from dlpatch.kernels.op import Op, Spec
from dlpatch.kernels.ops.shards.layout import ShardSpec

__all__ = ["Group", "ShardedContext"]

OpT = TypeVar("OpT", bound=Op[Any])

#: For each kind of attention, the op that decodes over one shard, and its spec.
_OVER_A_SHARD: dict[type[Op[Any]], tuple[type[Op[Any]], type[ShardSpec]]] = {
    contracts.PagedAttention: (contracts.ShardAttention, contracts.ShardAttentionSpec),
    contracts.LatentAttention: (contracts.ShardLatentAttention, contracts.ShardLatentAttentionSpec),
    contracts.SparseLatentAttention: (contracts.ShardSparseAttention, contracts.ShardSparseAttentionSpec),
    contracts.Int8SparseLatentAttention: (
        contracts.ShardInt8SparseAttention,
        contracts.ShardSparseAttentionSpec,
    ),
}
#: These need no change, because the adapter sends the tokens of other ranks to the spare block.
_WRITES = (contracts.CacheWrite, contracts.LatentCacheWrite, contracts.ByteCacheWrite)
#: An indexer scores all tokens, so these need a whole cache.
_INDEXER = (contracts.IndexCacheWrite, contracts.IndexTopK, contracts.Int8IndexTopK)


@dataclass(frozen=True)
class Group:
    """The ranks that share out the tokens, as one of them sees them."""

    shard: ShardSpec
    peers: Peers
    #: The longest sequence.
    context: int
    #: Raises the engine's refusal, given the words that follow the feature's name.
    refuse: Callable[[str], NoReturn]


class ShardedContext(Context):
    """Builds the ops of layers whose caches the ranks share out or, with `is_whole`, all keep in full."""

    def __init__(self, plain: Context, group: Group, is_whole: bool = False) -> None:
        vars(self).update(vars(plain), device=plain.device, dispatcher=plain.dispatcher)
        self._group, self._is_whole = group, is_whole

    def build(self, contract: type[OpT], spec: Spec) -> OpT:
        if not contract.caches or not isinstance(contract.state_kind, state.PagedCache):
            return super().build(contract, spec)
        if contract not in (*_OVER_A_SHARD, *_WRITES, *(_INDEXER if self._is_whole else ())):
            self._group.refuse(f"with a model that needs the op {contract.name}")
        if getattr(spec, "sliding_window", None):
            self._group.refuse("with a sliding window")
        op, shard = super().build(contract, spec), self._group.shard
        if self._is_whole:
            return cast(OpT, _OverWholeCache(contract, op, self._group))
        if contract in _WRITES:
            return op
        over_a_shard, its_spec = _OVER_A_SHARD[contract]
        fields = vars(shard) | vars(spec) | {"heads": vars(spec)["heads"] * shard.ranks}
        decode = super().build(over_a_shard, its_spec(**fields))
        return cast(OpT, _OverShards(contract, op, over_a_shard, decode, self._group))


def _tensor_names(contract: Any) -> list[str]:
    """Lists an op's parameters before `batch`."""
    return list(inspect.signature(contract.__call__).parameters)[1:-1]


class _OverWholeCache:
    """Runs an op on caches that have `ranks` times the heads, and so room for the tokens of all ranks."""

    def __init__(self, contract: type[Op[Any]], op: Any, group: Group) -> None:
        self._op, self._group = op, group
        self._is_cache = [name in contract.caches for name in _tensor_names(contract)]

    def __call__(self, *arguments: Any) -> Any:
        *tensors, batch = arguments
        shard, peers = self._group.shard, self._group.peers
        viewed = [
            x.view(len(x) * shard.ranks, x.shape[1], -1, x.shape[3]) if is_cache else x
            for x, is_cache in zip(tensors, self._is_cache, strict=True)
        ]
        return self._op(*viewed, with_whole_blocks(batch, shard, peers))


class _OverShards:
    """A decode brings the queries to the keys. A prefill has many queries, and brings the keys to them."""

    def __init__(
        self, contract: type[Op[Any]], prefill: Any, over_a_shard: type[Op[Any]], decode: Any, group: Group
    ) -> None:
        self._prefill, self._decode, self._group = prefill, decode, group
        self._names, self._caches = _tensor_names(contract), contract.caches
        self._queries = [name for name in _tensor_names(over_a_shard) if name.startswith("query")]
        self._others = _tensor_names(over_a_shard)[len(self._queries) :]

    def __call__(self, *arguments: Any) -> Tensor:
        *tensors, batch = arguments
        given: dict[str, Tensor] = dict(zip(self._names, tensors, strict=True))
        if batch.is_decode:
            return self._joined(given, batch)
        shard, peers, layout = self._group.shard, self._group.peers, self._prefill.limits.cache_layout
        blocks, block_size = given[self._caches[0]].shape[:2]
        most_tokens, results = min(self._group.context, blocks * block_size * shard.ranks), []
        for run in runs_of(batch, shard.ranks, block_size, most_tokens):
            own = {name: x if name in self._caches else x[run.tokens] for name, x in given.items()}
            if run.blocks is None:
                results.append(self._joined(own, run.batch))
                continue
            own |= {name: gathered(own[name], run.blocks, shard, peers, layout) for name in self._caches}
            results.append(self._prefill(*own.values(), run.batch))
        return results[0] if len(results) == 1 else torch.cat(results)

    def _joined(self, given: dict[str, Tensor], batch: Batch) -> Tensor:
        """Attends with the heads of all ranks over this shard, and returns the sum for this rank's heads."""
        peers, parts = self._group.peers, [given[name] for name in self._queries]
        query = peers.all_gather(parts[0] if len(parts) == 1 else torch.cat(parts, -1), 1)
        queries = query.split_with_sizes([part.shape[-1] for part in parts], -1)
        output, logs = self._decode(*queries, *(given[name] for name in self._others), batch)
        shares = peers.all_gather(logs[None], 0).softmax(0)[self._group.shard.rank]
        return peers.reduce_scatter(output.float() * shares[..., None], 1).to(query.dtype)
