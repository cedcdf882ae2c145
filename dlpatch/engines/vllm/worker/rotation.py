"""Fits a drafter to a rotated checkpoint."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.transformers_utils.repo_utils import get_hf_file_bytes

from dlpatch.checkpoints.checkpoint import Checkpoint
from dlpatch.checkpoints.rotation import Rotation, has_own_draft_head, is_rotated, rotated_last_norm
from dlpatch.engines.shared.overrides import overridden
from dlpatch.engines.shared.quantised.load import QuantisedLoad
from dlpatch.engines.vllm.layers.description import description_of
from dlpatch.errors import UnsupportedError
from dlpatch.kernels import fallbacks

if TYPE_CHECKING:
    from vllm.config.model import ModelConfig
    from vllm.config.speculative import SpeculativeConfig

__all__ = ["fit_drafter"]


def fit_drafter(
    drafter: Any,
    config: ModelConfig,
    own: QuantisedLoad | None,
    find_folder: Callable[[ModelConfig], str],
) -> AbstractContextManager[Any]:
    """Returns the context in which a model's weights must load. It changes only those of a drafter."""
    if config.runner_type != "draft":
        return nullcontext()
    speculation: SpeculativeConfig | None = get_current_vllm_config().speculative_config
    if speculation is None or speculation.method == "draft_model":
        return nullcontext()
    if own is not None:
        _fit_mtp(drafter, own.checkpoint)
        # The quantiser has turned such a drafter together with the model.
        if is_rotated(own.checkpoint.description):
            return nullcontext()
    target = speculation.target_model_config
    description = description_of(target)
    if description is None or not is_rotated(description):
        return nullcontext()
    if speculation.method not in ("eagle3", "dflash"):
        raise UnsupportedError(
            f"{description.file} says that the checkpoint is rotated, so the {speculation.method} drafter "
            f"{config.model} cannot read its last hidden states. Choose the checkpoint's own MTP layer, "
            "EAGLE-3, DFlash, a draft model or n-grams."
        )
    read_file = partial(get_hf_file_bytes, model=target.model, revision=target.revision)
    rotation = Rotation(Checkpoint(description, Path(find_folder(target))), read_file)
    load_weights = drafter.load_weights

    def load_turned(weights: Iterable[tuple[str, Tensor]]) -> Any:
        return load_weights(rotation.turn(weights))

    return overridden(drafter, "load_weights", load_turned)


def _fit_mtp(drafter: Any, checkpoint: Checkpoint) -> None:
    if has_own_draft_head(checkpoint):
        drafter.has_own_lm_head = True
    if (matrix := rotated_last_norm(checkpoint)) is None:
        return
    norms = [module for name, module in drafter.named_modules() if name.endswith(".hnorm")]
    if not norms:
        checkpoint.description.refuse(f"is_rot_used for the drafter {type(drafter).__name__}")
    # The matrix changes the size of a state, so it cannot be folded into the layer after the norm.
    for norm in norms:
        norm.register_buffer("rot", matrix.to(norm.weight), persistent=False)
        norm.register_forward_pre_hook(_restore_last_norm)
    fallbacks.record_engine_code(fallbacks.LAYER, "the rotation before an MTP layer is plain torch")


def _restore_last_norm(norm: Any, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return torch.nn.functional.linear(inputs[0], norm.rot), *inputs[1:]
