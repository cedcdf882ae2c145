"""Sending each token straight to its experts' ranks and back, by CANN's all-to-all ops."""

from __future__ import annotations

import logging
import os
import re
from dataclasses import replace
from functools import cache, cached_property
from typing import Any

import torch
import torch_npu
from torch import Tensor, distributed

from dlpatch.kernels import fallbacks
from dlpatch.kernels.ops.experts.exchange import Combine, Dispatch, Dispatched, ExchangeSpec
from dlpatch.kernels.peers import Peers
from dlpatch.vendors.ascend.installation import chip
from dlpatch.vendors.ascend.kernels.moe import COUNTS
from dlpatch.vendors.ascend.kernels.support import first_violation, unsupported

__all__ = ["NpuCombine", "NpuDispatch"]

_MIB = 1 << 20
_BUFFER_VARIABLE, _DEFAULT_BUFFER = "HCCL_BUFFSIZE", 200
_MAX_TOP_K = 16


def _is_a2() -> bool:
    return chip().name == "A2"


def _aligned(size: int, step: int) -> int:
    return size + -size % step


def _max_tokens(spec: ExchangeSpec) -> int:
    """Returns how many tokens of each rank the ops take, and HCCL's buffer holds."""
    # CANN reads the leading digits.
    digits = re.match(r"\s*\+?(\d+)", os.environ.get(_BUFFER_VARIABLE, ""))
    buffer = (int(digits[1]) if digits else _DEFAULT_BUFFER) * _MIB
    row = 2 * spec.hidden_size
    if _is_a2():
        rows = spec.ranks * min(spec.experts // spec.ranks, spec.top_k)
        return min(256, max(0, buffer - 4 * _MIB) // (2 * rows * row))
    sent, returned = _aligned(_aligned(row, 32) + 64, 512), _aligned(row, 512)
    return min(512, buffer // (2 * (spec.experts * sent + spec.top_k * returned)))


def _unsupported(spec: ExchangeSpec) -> str | None:
    ranks, experts, hidden = spec.ranks, spec.experts, spec.hidden_size
    on_a2 = [
        (ranks in (16, 32, 64, 128, 256), f"16, 32, 64, 128 or 256 ranks on A2, not {ranks}"),
        (experts <= min(512, 24 * ranks), "up to 512 experts on A2, and 24 on a rank"),
        (hidden % 32 == 0 and hidden <= 7168, "a width that is a multiple of 32, up to 7168, on A2"),
    ]
    on_a3 = [
        (2 <= ranks <= 768, "2 to 768 ranks"),
        (experts <= 1024, "up to 1024 experts"),
        (1024 <= hidden <= 8192, f"a width of 1024 to 8192 on A3, not {hidden}"),
    ]
    return (
        unsupported(
            spec,
            "npu_moe_distribute_dispatch_v2",
            (spec.divided and experts % ranks == 0, "whole experts, shared equally by ranks with own tokens"),
            *(on_a2 if _is_a2() else on_a3),
            (spec.top_k <= _MAX_TOP_K, f"at most {_MAX_TOP_K} experts a token"),
            (not spec.repeats, "no router that may name an expert twice"),
            (not spec.weights_inputs, "no experts whose inputs are weighted"),
        )
        or unsupported(spec, "npu_moe_distribute_combine_v2")
        or first_violation(
            (_max_tokens(spec) > 0, f"{_BUFFER_VARIABLE} has no room for a token of each rank")
        )
    )


@cache
def _own_communicator(group: Any) -> str:
    """Returns the name of a communicator of the same ranks. The ops share theirs with no other op."""
    ranks = distributed.get_process_group_ranks(group)
    own: Any = distributed.new_group(ranks, backend="hccl", use_local_synchronization=True)
    return str(own._get_backend(torch.device("npu")).get_hccl_comm_name(distributed.get_rank(own)))


def _algorithm() -> str:
    # On A2, HCCL's variables would otherwise choose an algorithm with other arguments and limits.
    return "fullmesh" if _is_a2() else ""


def _global_size(peers: Peers) -> int:
    """With the busiest rank's size, the others need no padding."""
    return max(peers.counts) * len(peers.counts)


def _at_least_one(spec: ExchangeSpec, ids: Tensor) -> Tensor:
    """The ops take no empty batch, so a rank without tokens sends one whose result is dropped."""
    return ids.int() if len(ids) else torch.arange(spec.top_k, dtype=torch.int32, device=ids.device)[None]


def _note(op: str, peers: Peers, reason: str) -> None:
    # Every long prefill is gathered, which is no cause for a warning.
    fallbacks.record(op, reason if peers.link else "it needs several ranks", logging.INFO)


class NpuDispatch(Dispatch):
    @classmethod
    def unsupported(cls, spec: ExchangeSpec) -> str | None:
        return _unsupported(spec)

    @cached_property
    def max_tokens(self) -> int:  # type: ignore[override]
        return _max_tokens(self.spec)

    def connect(self, peers: Peers) -> Peers:
        return replace(peers, link=_own_communicator(peers.group))

    def __call__(self, x: Tensor, weights: Tensor, ids: Tensor, peers: Peers) -> Dispatched:
        spec = self.spec
        if peers.link is None or not 0 < max(peers.counts) <= self.max_tokens:
            _note(self.name, peers, f"the op and {_BUFFER_VARIABLE} allow {self.max_tokens} tokens a rank")
            return super().__call__(x, weights, ids, peers)
        rows, _, origins, counts, received, of_tp, scales = torch_npu.npu_moe_distribute_dispatch_v2(
            x if len(x) else x.new_zeros(1, spec.hidden_size),
            _at_least_one(spec, ids),
            peers.link,
            spec.ranks,
            peers.rank,
            spec.experts,
            expert_token_nums_type=COUNTS,
            group_tp="" if _is_a2() else peers.link,
            tp_world_size=0 if _is_a2() else 1,
            global_bs=_global_size(peers),
            comm_alg=_algorithm(),
        )
        return Dispatched(rows, counts=counts, route=(origins, received, of_tp, scales))


class NpuCombine(Combine):
    @classmethod
    def unsupported(cls, spec: ExchangeSpec) -> str | None:
        return _unsupported(spec)

    def __call__(
        self, outputs: Tensor, weights: Tensor, ids: Tensor, peers: Peers, route: tuple[Tensor, ...] = ()
    ) -> Tensor:
        if not route:
            _note(self.name, peers, "the tokens were gathered")
            return super().__call__(outputs, weights, ids, peers)
        spec, (origins, received, of_tp, scales) = self.spec, route
        total: Tensor = torch_npu.npu_moe_distribute_combine_v2(
            outputs,
            _at_least_one(spec, ids),
            origins,
            received,
            weights.float() if len(ids) else weights.new_zeros(1, spec.top_k, dtype=torch.float32),
            peers.link,
            spec.ranks,
            peers.rank,
            spec.experts,
            tp_send_counts=None if _is_a2() else of_tp,
            expand_scales=scales,
            group_tp="" if _is_a2() else peers.link,
            tp_world_size=0 if _is_a2() else 1,
            global_bs=_global_size(peers),
            comm_alg=_algorithm(),
        )
        return total[: len(ids)]
