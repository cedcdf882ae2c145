"""Lets torchvision import beside a build of torch that its compiled library does not fit."""

from __future__ import annotations

from collections.abc import Callable

from dlpatch.packs.pack import Pack

__all__ = ["declare_torchvision_schemas"]


def declare_torchvision_schemas(pack: Pack) -> None:
    """Adds the patch `torchvision_schemas` to an adapter's pack."""
    pack.wrap(
        "torchvision.extension:_has_ops",
        requires={"torchvision": ">=0.19"},
        reason="PyPI's torchvision links against CUDA torch. Beside another build its operators do not load, "
        "and its import then fails on two of them. The engines need only its Python transforms.",
        remove_when="torchvision guards nms and qnms like its other operators.",
    )(torchvision_schemas)


def torchvision_schemas(original: Callable[[], bool]) -> bool:
    # torchvision calls this just before it registers nms and qnms. Calling those still raises its own error.
    import torch

    loaded = original()
    for name in ("nms", "qnms"):
        if not loaded and not hasattr(torch.ops.torchvision, name):
            torch.library.define(
                f"torchvision::{name}", "(Tensor dets, Tensor scores, float iou_threshold) -> Tensor"
            )
    return loaded
