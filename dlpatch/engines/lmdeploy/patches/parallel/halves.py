"""Splits a step's metadata for lmdeploy's micro-batches."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

from dlpatch.engines.lmdeploy.pack import models_of, pack
from dlpatch.engines.lmdeploy.parallel.layout import RELEASES

_MODEL = "lmdeploy.pytorch.models.deepseek_v2"


@pack.replace(
    f"{_MODEL}:get_new_meta",
    independent="It only slices the metadata of lmdeploy's own kernels.",
    feature=models_of("deepseek_v2"),
    versions=RELEASES,
    reason="A half of the step gets its metadata by the fields of the CUDA backend.",
    remove_when="A backend splits its own metadata.",
)
def metadata_of_half(attn_metadata: Any, start_idx: int, end_idx: int) -> Any:
    from dlpatch.engines.lmdeploy.parallel.halves import part_of

    return part_of(attn_metadata, start_idx, end_idx)


@pack.wrap(
    f"{_MODEL}:split_input",
    feature=models_of("deepseek_v2"),
    versions=RELEASES,
    reason="Unlike DeepEP, the exchange must know how many tokens each replica's halves have.",
    remove_when="The replicas agree on their halves before the step.",
)
def agree_on_halves(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    from dlpatch.engines.lmdeploy.parallel.halves import running

    given = inspect.signature(original).bind(*args, **kwargs).arguments
    return running.get().split(
        lambda step: original(**given | {"attn_metadata": step}), given["attn_metadata"]
    )
