"""Lets SGLang return the positions that sparse attention chose. `layers/sparse.py` hands them over."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from dlpatch.engines.sglang.pack import pack
from dlpatch.engines.sglang.support import SUPPORT
from dlpatch.engines.shared.releases import is_installed

if TYPE_CHECKING:
    from sglang.srt.configs.model_config import ModelConfig

_OPTION = "`--enable-return-indexer-topk`"


@pack.wrap(
    "sglang.srt.state_capturer.indexer_topk:create_indexer_capturer",
    reason="SGLang drops the option with a warning, on most devices and for a model without an indexer.",
    remove_when="SGLang records the positions on any device, or refuses to start.",
)
def record_positions(original: Callable[..., Any], *, model_config: ModelConfig, **kwargs: Any) -> Any:
    from sglang.srt.runtime_context import get_exec, get_parallel, get_schedule, get_spec
    from sglang.srt.state_capturer import indexer_topk

    from dlpatch.engines.sglang.options import has_recurrent_state, sparse_top_k
    from dlpatch.engines.shared.overrides import overridden

    if not get_exec().features.enable_return_indexer_topk:
        return None
    lacking = {
        "a release before 0.5.23": not is_installed("sglang", ">=0.5.23"),
        "a model without the indexer of DeepSeek-V3.2": not sparse_top_k(model_config)
        or has_recurrent_state(model_config),
        "attention that is split among ranks": get_parallel().attn_tp_size > 1,
        "pipeline parallelism": get_parallel().pp_size > 1,
        "speculation": get_spec().speculative_algorithm,
        # SGLang's buffer has the size of a chunk.
        "prefills that are not chunked": (get_schedule().chunked_prefill_size or 0) <= 0,
    }
    for what in filter(lacking.get, lacking):
        SUPPORT.refuse(f"{_OPTION} with {what}", "Leave the option out.")
    create = indexer_topk._create_indexer_capturer_raw

    def on_device(**given: Any) -> Any:
        return create(**given | {"device": kwargs["device"]})

    with overridden(indexer_topk, "_create_indexer_capturer_raw", on_device):
        return original(model_config=model_config, **kwargs | {"device": "cuda"})


@pack.wrap(
    "sglang.srt.managers.tokenizer_manager:TokenizerManager._validate_one_request",
    reason="A server that does not record the positions answers without them.",
    remove_when="SGLang refuses such a request.",
)
def refuse_unrecorded(original: Callable[..., None], self: Any, obj: Any, *args: Any, **kwargs: Any) -> None:
    from sglang.srt.managers.io_struct import GenerateReqInput
    from sglang.srt.runtime_context import get_exec

    is_asked = isinstance(obj, GenerateReqInput) and obj.return_indexer_topk
    if is_asked and not get_exec().features.enable_return_indexer_topk:
        raise ValueError(f"`return_indexer_topk` needs a server that was started with {_OPTION}.")
    original(self, obj, *args, **kwargs)
