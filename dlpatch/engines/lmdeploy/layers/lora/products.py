"""lmdeploy's LoRA op, and the adapter of each token of a step."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from lmdeploy.pytorch.backends.lora import LoRAImpl
from torch import Tensor

from dlpatch.engines.shared.context import Context
from dlpatch.engines.shared.lora.products import Products
from dlpatch.errors import DlpatchError

if TYPE_CHECKING:
    from lmdeploy.pytorch.backends.lora import AdapterInfo
    from lmdeploy.pytorch.model_inputs import StepContext

__all__ = ["Lora", "TokenAdapters"]


class TokenAdapters:
    """Holds each token's slot, which is lmdeploy's number of the adapter less one."""

    def __init__(self, context: Context, device: torch.device) -> None:
        self._for_graphs = torch.full((context.limits.max_graph_batch,), -1, device=device)
        self._slots, self._tokens = self._for_graphs, 0

    def begin_step(self, step: StepContext) -> None:
        self._tokens, ids = step.input_ids.numel(), step.local_adapter_ids
        if ids is None:
            # Only the steps without requests have none.
            self._slots = self._for_graphs.new_full((self._tokens,), -1)
        elif step.is_decoding:
            self._slots = (ids - 1)[:, None].expand(-1, self._tokens // len(ids)).flatten()
        else:
            self._slots = (ids - 1)[step.attn_metadata.batch.device_rows]
        if step.is_decoding and self._tokens <= len(self._for_graphs):
            self._for_graphs[: self._tokens] = self._slots
            self._slots = self._for_graphs

    def first(self, count: int) -> Tensor:
        if not self._tokens <= count <= len(self._slots):
            raise DlpatchError(f"A layer with LoRA got {count} rows in a step of {self._tokens} tokens.")
        return self._slots[:count]


class Lora(LoRAImpl):
    """It needs all adapters in one rank, with their scales in the second factor, as `loading` leaves them."""

    adapters: TokenAdapters

    def __init__(self, context: Context) -> None:
        self._products = Products(context)

    def forward(
        self,
        x: Tensor,
        lora_A: Tensor,
        lora_B: Tensor,
        base_output: Tensor,
        adapter_info: AdapterInfo,
        ctx_mgr: Any,
        colwise: bool,
        is_tp: bool = True,
    ) -> Tensor:
        down, up = (factors.unflatten(0, (-1, adapter_info.max_rank)) for factors in (lora_A, lora_B))
        rows, share = x.flatten(0, -2), base_output[..., adapter_info.base_slice]
        share.add_(self._products(rows, down, up.mT, self.adapters.first(len(rows))).view(share.shape))
        return base_output
