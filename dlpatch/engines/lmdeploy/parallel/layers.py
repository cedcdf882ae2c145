"""Connects the layers that lie on the ranks of several replicas, or whose experts are shared out."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from lmdeploy.pytorch.config import TPMode
from lmdeploy.pytorch.distributed import get_dist_manager
from lmdeploy.pytorch.nn.linear.default import BaseLinear
from lmdeploy.pytorch.nn.moe.base import MoEAllReduce
from lmdeploy.pytorch.nn.moe.default import FusedMoE
from torch import Tensor, distributed, nn
from torch.nn import functional

from dlpatch.engines.lmdeploy.layers.moe import Experts
from dlpatch.engines.lmdeploy.parallel.replicas import Replicas
from dlpatch.engines.lmdeploy.support import SUPPORT
from dlpatch.engines.shared.context import Context
from dlpatch.engines.shared.layers.exchange import Exchange, exchange_among
from dlpatch.engines.shared.layers.experts import ExpertsCall
from dlpatch.errors import DlpatchError
from dlpatch.kernels.ops.experts.exchange import ExchangeSpec
from dlpatch.kernels.peers import Peers

if TYPE_CHECKING:
    from lmdeploy.pytorch.distributed import DistContext

__all__ = ["connect_ranks"]

_SUMS = ("_all_reduce", False)
# By model file: the attribute and the value with which a block of experts adds up nothing over ranks itself.
_BLOCKS: dict[str, tuple[str, object] | None] = {
    **dict.fromkeys(["deepseek", "deepseek_v2", "glm4_moe", "hy3", "kimi_k2_language"], _SUMS),
    **dict.fromkeys(["qwen2_moe", "qwen3_next"], _SUMS),
    **dict.fromkeys(["gpt_oss", "mixtral", "phi3_moe", "qwen3_moe", "qwen3_5_moe", "sdar_moe"]),
    "llama4": ("tp", 1),
}


class _Group:
    """The ranks of several replicas that hold one layer. A replica deals its rows out to its own ranks."""

    def __init__(self, replicas: Replicas, ranks: DistContext, group: Any) -> None:
        self._replicas, self._group = replicas, group
        self._own_ranks, self._own_replica = ranks.dist_config.attn_tp, ranks.dp_rank
        self._own = Peers(ranks.attn_tp_group.rank, (), ranks.attn_tp_group.gpu_group)
        self._members = distributed.get_process_group_ranks(group)
        self._peers = Peers(distributed.get_rank(group), (), group)
        self._tokens = 0

    def counts(self) -> list[int]:
        """Returns the rows of each rank of the group."""
        rows = self._replicas.rows()
        return [rows[rank // self._own_ranks] // self._own_ranks for rank in self._members]

    def share(self, x: Tensor, padding: Tensor | None = None) -> Tensor:
        """Returns this rank's rows. Those beyond the step's are `padding`, or zeros."""
        rows = self._replicas.rows()[self._own_replica]
        if (missing := rows - len(x)) < 0:
            raise DlpatchError(
                f"A layer got {len(x)} rows, and the other replicas expect {rows}. Run this model with dp=1."
            )
        if missing and padding is None:
            x = functional.pad(x, (0, 0, 0, missing))
        elif missing and padding is not None:
            x = torch.cat((x, padding.expand(missing, -1)))
        return x.chunk(self._own_ranks)[self._own.rank]

    def joined(self, share: Tensor, tokens: int) -> Tensor:
        """Undoes `share`."""
        if self._own_ranks > 1:
            share = self._own.gather(share, [len(share)] * self._own_ranks)
        return share[:tokens]

    def project(self, linear: BaseLinear, x: Tensor) -> Tensor:
        """The first projection of a block takes all replicas' tokens, and the last gives them back."""
        rows = x.flatten(0, -2)
        if linear.dp_gather:
            self._tokens = len(rows)
            rows = self._peers.gather(self.share(rows), self.counts())
        rows = linear._forward_default(rows, False, None)
        if linear.all_reduce:
            rows = self.joined(self._peers.scatter_sums(rows, self.counts()), self._tokens)
        return rows.view(*x.shape[:-2], *rows.shape)

    def exchange(
        self, exchange: Exchange, experts: ExpertsCall, x: Tensor, weights: Tensor, ids: Tensor, *held: Any
    ) -> Tensor:
        # A kernel may refuse a row that names one expert twice.
        distinct = torch.arange(ids.shape[1], dtype=ids.dtype, device=ids.device)
        shares = self.share(x), self.share(weights), self.share(ids, distinct)
        return self.joined(exchange(experts, self.counts(), *shares, *held), len(x))


def connect_ranks(model: nn.Module, context: Context, max_batch: int, is_eager: bool) -> Context:
    """Returns the context for the model's graphs. All ranks must call it together."""
    ranks: DistContext = get_dist_manager().current_context()
    config = ranks.dist_config
    if config.dp == config.ep == 1:
        return context
    replicas = Replicas(context, config, max_batch, is_eager) if config.dp > 1 else None
    blocks = [(block, child) for block in model.modules() for child in block.children()]
    blocks = [(block, child) for block, child in blocks if isinstance(child, FusedMoE)]
    if config.dp == 1 and not blocks:
        SUPPORT.refuse("`ep` for a model without experts", "Use `tp`.")
    for block, experts in blocks:
        _complete_each_part(block, experts)
        _connect_experts(experts, context, ranks, replicas)
    if replicas is None:
        return context
    if config.mlp_tp_mode == TPMode.DP_TP:
        group = _Group(replicas, ranks, ranks.mlp_tp_group.gpu_group)
        for linear in model.modules():
            if isinstance(linear, BaseLinear) and linear.tp_mode == TPMode.DP_TP:
                # lmdeploy's collectives take lists of unequal tensors, which gloo refuses.
                linear._forward_dp_tp = partial(group.project, linear)
    return replicas.context_for_graphs()


def _complete_each_part(block: nn.Module, experts: FusedMoE) -> None:
    """Makes the routed and the shared experts each add up their own parts.

    lmdeploy's blocks add both up at once, which is right only if both are split over the same ranks.
    """
    file = type(block).__module__.removeprefix("lmdeploy.pytorch.models.")
    if file not in _BLOCKS:
        SUPPORT.refuse(f"data or expert parallelism for {type(block).__name__}", "Use `tp` alone.")
    if setting := _BLOCKS[file]:
        setattr(block, *setting)
    experts.all_reduce = experts.tp > 1
    for part in block.modules():
        if isinstance(part, MoEAllReduce):
            part._all_reduce = False
        elif isinstance(part, BaseLinear) and part.is_tp and not part.colwise:
            part.all_reduce = True


def _connect_experts(
    layer: FusedMoE, context: Context, ranks: DistContext, replicas: Replicas | None
) -> None:
    experts: Experts = layer.impl
    if replicas is None:
        experts.across_ranks = partial(_summed, ranks.ep_gpu_group)
        return
    if layer.ep > 1:
        group, host_group = ranks.ep_gpu_group, ranks.cpu_group
    elif layer.tp_mode == TPMode.DP_TP:
        group, host_group = ranks.moe_tp_group.gpu_group, ranks.moe_tp_group.cpu_group
    else:
        return
    spec = ExchangeSpec(
        dtype=layer.dtype,
        experts=experts.count,
        hidden_size=layer.hidden_dim,
        top_k=experts.top_k,
        ranks=distributed.get_world_size(group),
        divided=layer.ep > 1 and experts.count % layer.ep == 0,
    )
    exchange = exchange_among(context, spec, group, host_group)
    experts.across_ranks = partial(_Group(replicas, ranks, group).exchange, exchange)
    layer.forward = partial(_without_collectives, layer)


def _summed(group: Any, experts: Callable[..., Tensor], *arguments: Any) -> Tensor:
    """All ranks have the same tokens, so none need travel."""
    output = experts(*arguments)
    distributed.all_reduce(output, group=group)
    return output


def _without_collectives(
    layer: FusedMoE, hidden_states: Tensor, topk_weights: Tensor, topk_idx: Tensor
) -> Tensor:
    weights = layer.gate_up.weight, layer.down.weight, layer.gate_up.bias, layer.down.bias
    output: Tensor = layer.impl.forward(
        hidden_states, topk_weights, topk_idx, *weights, act_func=layer.act_func
    )
    return output
