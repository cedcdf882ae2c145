"""LoRA adapters on the kernels. vLLM loads them, and says which one each token uses."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from vllm.forward_context import get_forward_context, is_forward_context_available
from vllm.lora.punica_wrapper.punica_base import PunicaWrapperBase

from dlpatch.engines.shared import active
from dlpatch.engines.shared.releases import is_installed
from dlpatch.engines.vllm.runner.adapted_rows import FIRST_ROW, first_scored_row
from dlpatch.kernels.contracts import Lora, LoraSpec
from dlpatch.kernels.ops.lora import for_each_adapter

if TYPE_CHECKING:
    from vllm.lora.layers import LoRAMapping

__all__ = ["Adapters"]


class Adapters(PunicaWrapperBase):
    """The class through which vLLM's layers apply adapters. Their weights are [slots, 1, out, in]."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # A graph's padding looks up rows by the part that no step has filled.
        self._embeddings_indices.zero_()
        self._kernels: dict[tuple[torch.Size, torch.Size], Lora] = {}
        #: The slots of the adapters that the current step uses.
        self.slots_in_step: list[int] = []

    def update_metadata(
        self,
        mapping: LoRAMapping,
        lora_index_to_id: list[int | None],
        max_loras: int,
        vocab_size: int,
        **kwargs: Any,
    ) -> None:
        # The base class would also describe the sequences, and wait for the device to do so.
        sizes = (max_loras,) if is_installed("vllm", ">=0.36") else (max_loras, vocab_size)
        self._update_base_metadata(mapping, lora_index_to_id, *sizes)
        used = set(mapping.index_mapping)
        self.slots_in_step = [slot for slot, adapter in enumerate(lora_index_to_id) if adapter in used]

    def add_lora_linear(
        self,
        y: Tensor,
        x: Tensor,
        lora_a_stacked: Sequence[Tensor],
        lora_b_stacked: Sequence[Tensor],
        scale: float,
        output_slices: Sequence[int],
        **kwargs: Any,
    ) -> None:
        adapters = self.of_tokens(len(x))
        for share, down, up in zip(y.split(output_slices, -1), lora_a_stacked, lora_b_stacked, strict=True):
            share.add_(self._apply(x, down, up, adapters), alpha=scale)

    def add_lora_logits(
        self,
        y: Tensor,
        x: Tensor,
        lora_a_stacked: Tensor,
        lora_b_stacked: Tensor,
        scale: float,
        **kwargs: Any,
    ) -> None:
        first = first_scored_row.get()
        adapters = self._sampler_indices if first is None else self._token_lora_indices[first:]
        change = self._apply(x, lora_a_stacked, lora_b_stacked, adapters[: len(x)])
        width = min(y.shape[-1], change.shape[-1])
        y[:, :width].add_(change[:, :width], alpha=scale)

    # The others have a collective or a lookup between the two products, so they use the reference's halves.

    def add_shrink(
        self, y: Tensor, x: Tensor, lora_a_stacked: Sequence[Tensor], scale: float, **kwargs: Any
    ) -> None:
        for share, down in zip(y, lora_a_stacked, strict=True):
            share.copy_(for_each_adapter(x, down[:, 0], self.of_tokens(len(x))) * scale)

    def add_expand(
        self,
        y: Tensor,
        x: Tensor,
        lora_b_stacked: Sequence[Tensor],
        output_slices: Sequence[int],
        offset_start: int = 0,
        add_inputs: bool = True,
        **kwargs: Any,
    ) -> None:
        shares = y[:, offset_start : offset_start + sum(output_slices)].split(output_slices, -1)
        for share, low_rank, up in zip(shares, x, lora_b_stacked, strict=True):
            change = for_each_adapter(low_rank, up[:, 0], self.of_tokens(len(y)))
            share.copy_(share + change if add_inputs else change)

    def add_lora_grouped_linear(
        self, y: Tensor, x: Tensor, lora_a_stacked: Tensor, lora_b_stacked: Tensor
    ) -> None:
        """Each head of latent attention is a group. The weights are [slots, groups, out, in]."""
        adapters = self.of_tokens(len(x))[:, None, None]
        for slot, (first, second) in enumerate(zip(lora_a_stacked, lora_b_stacked, strict=True)):
            change = x.transpose(0, 1).to(first.dtype) @ first.mT @ second.mT
            y.copy_(torch.where(adapters == slot, y + change.transpose(0, 1), y))

    def add_lora_embedding(
        self, y: Tensor, x: Tensor, lora_b_stacked: Tensor, add_inputs: bool = True, **kwargs: Any
    ) -> None:
        self.add_expand(y, x[None], [lora_b_stacked], [y.shape[-1]], add_inputs=add_inputs)

    def apply_lora_full_linear(
        self, y: Tensor, x: Tensor, weight_stacked: Tensor, bias_stacked: Tensor, module_enabled: Tensor
    ) -> None:
        adapted = for_each_adapter(x, weight_stacked[:, 0], self._sampler_indices[: len(x)])
        y.copy_(self._select_full_linear_output(y, adapted, bias_stacked, module_enabled))

    def of_tokens(self, count: int) -> Tensor:
        """Returns a view of vLLM's buffer, which keeps its address, so that a graph can read it."""
        memo = get_forward_context().attn_metadata.memo if is_forward_context_available() else {}
        adapters: Tensor = self._token_lora_indices[memo.get(FIRST_ROW, 0) :][:count]
        # A graph's padding may have more rows than any step.
        return (
            adapters
            if len(adapters) == count
            else torch.nn.functional.pad(adapters, (0, count - len(adapters)))
        )

    def _apply(self, x: Tensor, down: Tensor, up: Tensor, adapters: Tensor) -> Tensor:
        if (down.shape, up.shape) not in self._kernels:
            (slots, _, rank, inputs), outputs = down.shape, up.shape[2]
            spec = LoraSpec(
                dtype=down.dtype, slots=slots, rank=rank, in_features=inputs, out_features=outputs
            )
            self._kernels[down.shape, up.shape] = active.context().build(Lora, spec)
        return self._kernels[down.shape, up.shape](x.to(down.dtype), down[:, 0], up[:, 0], adapters)
