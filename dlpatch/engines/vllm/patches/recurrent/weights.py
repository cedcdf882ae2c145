"""Lets the hybrid models load what transformers saves."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

from dlpatch.engines.vllm.pack import CACHE_GROUPS, models_of, pack
from dlpatch.errors import UnsupportedError

if TYPE_CHECKING:
    from torch import Tensor
    from vllm.model_executor.models.olmo_hybrid import OlmoHybridForCausalLM


@pack.wrap(
    "vllm.model_executor.models.olmo_hybrid:OlmoHybridForCausalLM.load_weights",
    versions=CACHE_GROUPS,
    feature=models_of("olmo_hybrid"),
    reason="transformers saves the norms of this model under their older names, and cuts its convolution "
    "into equal thirds although the values are wider than the keys.",
    remove_when="vLLM reads what transformers saves.",
)
def olmo_hybrid_layout(
    original: Callable[..., Any], self: OlmoHybridForCausalLM, weights: Iterable[tuple[str, Any]]
) -> Any:
    def renamed(name: str) -> str:
        name = name.replace(".attention_layer_norm.", ".input_layernorm.")
        return name.replace(".feedforward_layer_norm.", ".post_attention_layernorm.")

    config = self.config
    keys = config.linear_num_key_heads * config.linear_key_head_dim
    widths = {"q": keys, "k": keys, "v": config.linear_num_value_heads * config.linear_value_head_dim}
    return original(self, _recut_convolutions(((renamed(name), it) for name, it in weights), widths))


def _recut_convolutions(
    weights: Iterable[tuple[str, Tensor]], widths: dict[str, int]
) -> Iterator[tuple[str, Tensor]]:
    """Gives the query, key and value parts of each convolution these widths."""
    import torch

    waiting: dict[str, Tensor] = {}
    for name, tensor in weights:
        part = re.fullmatch(r"(.*)([qkv])_conv1d\.weight", name)
        if not part or len(tensor) == widths[part[2]] or 3 * len(tensor) != sum(widths.values()):
            yield name, tensor
            continue
        waiting[name] = tensor
        names = [f"{part[1]}{letter}_conv1d.weight" for letter in widths]
        if all(each in waiting for each in names):
            whole = torch.cat([waiting.pop(each) for each in names])
            yield from zip(names, whole.split_with_sizes(list(widths.values())), strict=True)
    if waiting:
        raise UnsupportedError(
            f"The weights hold {', '.join(waiting)} without the other parts of that convolution. "
            "Load its query, key and value parts together."
        )
