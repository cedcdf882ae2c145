"""Every op contract and its spec, for adapters and vendors to import from one place."""

from __future__ import annotations

import importlib
import pkgutil
from typing import Any

from dlpatch.errors import DlpatchError
from dlpatch.kernels import ops
from dlpatch.kernels.batch import Batch, Spare
from dlpatch.kernels.op import Op, Packed
from dlpatch.kernels.ops.activation import ActivationSpec, GatedActivation
from dlpatch.kernels.ops.attention import (
    AttentionSpec,
    ChunkedAttention,
    ChunkedAttentionSpec,
    LatentAttention,
    LatentAttentionSpec,
    PagedAttention,
    VisionAttention,
    VisionAttentionSpec,
)
from dlpatch.kernels.ops.attention_variants import (
    AlibiAttention,
    CrossAttention,
    SinkAttention,
    SpanAttention,
)
from dlpatch.kernels.ops.cache import CacheSpec, CacheWrite, LatentCacheSpec, LatentCacheWrite
from dlpatch.kernels.ops.experts.clamped import (
    ClampedExperts,
    ClampedExpertsSpec,
    QuantisedClampedExperts,
    QuantisedClampedExpertsSpec,
)
from dlpatch.kernels.ops.experts.exchange import Combine, Dispatch, Dispatched, ExchangeSpec, TakesGroups
from dlpatch.kernels.ops.experts.plain import Experts, ExpertsSpec, MoeRouting, RoutingSpec
from dlpatch.kernels.ops.experts.quantised import QuantisedExperts, QuantisedExpertsSpec
from dlpatch.kernels.ops.hyper import HyperMix, HyperMixSpec
from dlpatch.kernels.ops.int8_cache import (
    Int8CacheWrite,
    Int8LatentAttention,
    Int8LatentCacheWrite,
    Int8PagedAttention,
)
from dlpatch.kernels.ops.linear import Linear, LinearSpec
from dlpatch.kernels.ops.lora import Lora, LoraSpec
from dlpatch.kernels.ops.norm import AddRmsNorm, NormSpec, RmsNorm
from dlpatch.kernels.ops.quantised import (
    Fp4Linear,
    Fp8Linear,
    GroupedSpec,
    QuantisedLinear,
    StaticW8A8Linear,
    W4A8Linear,
    W4A16Linear,
    W4A16Spec,
    W8A8Linear,
    W8A16Linear,
)
from dlpatch.kernels.ops.recurrent.conv import CausalConv1d, ConvSpec
from dlpatch.kernels.ops.recurrent.delta import GatedDelta, GatedDeltaSpec
from dlpatch.kernels.ops.recurrent.gated_norm import GatedNormSpec, GatedRmsNorm
from dlpatch.kernels.ops.recurrent.scan import ScanSpec, SelectiveScan
from dlpatch.kernels.ops.relative import RelativeAttention, RelativeAttentionSpec
from dlpatch.kernels.ops.rotary import MultimodalRotary, MultimodalRotarySpec, Rotary, RotarySpec
from dlpatch.kernels.ops.rounded.cache import EncodeRows, ExpandCache, RoundedSpec
from dlpatch.kernels.ops.sampling import Draw, SamplingSpec, TopKTopP
from dlpatch.kernels.ops.shards.attention import (
    ShardAttention,
    ShardAttentionSpec,
    ShardLatentAttention,
    ShardLatentAttentionSpec,
)
from dlpatch.kernels.ops.shards.layout import ShardSpec
from dlpatch.kernels.ops.shards.sparse import (
    ShardInt8SparseAttention,
    ShardSparseAttention,
    ShardSparseAttentionSpec,
)
from dlpatch.kernels.ops.sparse.attention import (
    SparseLatentAttention,
    SparseLatentAttentionSpec,
    SparseSinkAttention,
)
from dlpatch.kernels.ops.sparse.compressed import PartialAttention, PartialAttentionSpec, PoolSpec, PoolTokens
from dlpatch.kernels.ops.sparse.indexer import IndexCacheSpec, IndexCacheWrite, IndexSpec, IndexTopK
from dlpatch.kernels.ops.sparse.int8 import (
    ByteCacheWrite,
    Int8IndexTopK,
    Int8SparseLatentAttention,
    RoundRows,
    RowSpec,
)
from dlpatch.kernels.ops.sparse.pooled import (
    PooledIndexSpec,
    PooledTopK,
    SparseAttention,
    SparseAttentionSpec,
)
from dlpatch.kernels.peers import Peers

__all__ = [
    "CONTRACTS",
    "ActivationSpec",
    "AddRmsNorm",
    "AlibiAttention",
    "AttentionSpec",
    "Batch",
    "ByteCacheWrite",
    "CacheSpec",
    "CacheWrite",
    "CausalConv1d",
    "ChunkedAttention",
    "ChunkedAttentionSpec",
    "ClampedExperts",
    "ClampedExpertsSpec",
    "Combine",
    "ConvSpec",
    "CrossAttention",
    "Dispatch",
    "Dispatched",
    "Draw",
    "EncodeRows",
    "ExchangeSpec",
    "ExpandCache",
    "Experts",
    "ExpertsSpec",
    "Fp4Linear",
    "Fp8Linear",
    "GatedActivation",
    "GatedDelta",
    "GatedDeltaSpec",
    "GatedNormSpec",
    "GatedRmsNorm",
    "GroupedSpec",
    "HyperMix",
    "HyperMixSpec",
    "IndexCacheSpec",
    "IndexCacheWrite",
    "IndexSpec",
    "IndexTopK",
    "Int8CacheWrite",
    "Int8IndexTopK",
    "Int8LatentAttention",
    "Int8LatentCacheWrite",
    "Int8PagedAttention",
    "Int8SparseLatentAttention",
    "LatentAttention",
    "LatentAttentionSpec",
    "LatentCacheSpec",
    "LatentCacheWrite",
    "Linear",
    "LinearSpec",
    "Lora",
    "LoraSpec",
    "MoeRouting",
    "MultimodalRotary",
    "MultimodalRotarySpec",
    "NormSpec",
    "Op",
    "Packed",
    "PagedAttention",
    "PartialAttention",
    "PartialAttentionSpec",
    "Peers",
    "PoolSpec",
    "PoolTokens",
    "PooledIndexSpec",
    "PooledTopK",
    "QuantisedClampedExperts",
    "QuantisedClampedExpertsSpec",
    "QuantisedExperts",
    "QuantisedExpertsSpec",
    "QuantisedLinear",
    "RelativeAttention",
    "RelativeAttentionSpec",
    "RmsNorm",
    "Rotary",
    "RotarySpec",
    "RoundRows",
    "RoundedSpec",
    "RoutingSpec",
    "RowSpec",
    "SamplingSpec",
    "ScanSpec",
    "SelectiveScan",
    "ShardAttention",
    "ShardAttentionSpec",
    "ShardInt8SparseAttention",
    "ShardLatentAttention",
    "ShardLatentAttentionSpec",
    "ShardSparseAttention",
    "ShardSparseAttentionSpec",
    "ShardSpec",
    "SinkAttention",
    "SpanAttention",
    "Spare",
    "SparseAttention",
    "SparseAttentionSpec",
    "SparseLatentAttention",
    "SparseLatentAttentionSpec",
    "SparseSinkAttention",
    "StaticW8A8Linear",
    "TakesGroups",
    "TopKTopP",
    "VisionAttention",
    "VisionAttentionSpec",
    "W4A8Linear",
    "W4A16Linear",
    "W4A16Spec",
    "W8A8Linear",
    "W8A16Linear",
]


def _find_contracts() -> dict[str, type[Op[Any]]]:
    contracts: dict[str, type[Op[Any]]] = {}
    for file in pkgutil.walk_packages(ops.__path__, f"{ops.__name__}."):
        for value in vars(importlib.import_module(file.name)).values():
            is_op = isinstance(value, type) and Op in value.__mro__
            if is_op and "name" in vars(value) and contracts.setdefault(value.name, value) is not value:
                raise DlpatchError(
                    f"Both {contracts[value.name]} and {value} have the op name {value.name}. Rename one."
                )
    return dict(sorted(contracts.items()))


#: Every contract in `dlpatch.kernels.ops`, by its op name.
CONTRACTS = _find_contracts()
