"""Loads checkpoints that leave out parameters which SGLang's model builds and never uses."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from dlpatch.engines.sglang.pack import pack

if TYPE_CHECKING:
    from torch import Tensor


def _unused(model: Any) -> Iterator[Tensor]:
    routers = []
    for module in model.modules():
        if vars(module).get("is_kv_shared_layer"):
            yield from (module.qkv_proj.weight.data[module.q_size :], module.k_norm.weight.data)
        elif type(module).__name__ == "FalconH1HybridAttentionDecoderLayer":
            yield from (module.q_norm.weight.data, module.k_norm.weight.data)
        elif type(module).__name__ in ("BertEmbedding", "RobertaEmbedding"):
            yield module.position_ids.data
        elif type(module).__name__ == "WhisperAttention" and not module.is_cross_attention:
            # The keys have no bias.
            yield module.qkv_proj.bias.data.chunk(3)[1]
        elif type(module).__name__ == "ZayaRouter" and module.use_eda:
            routers.append(module)
    # The first router has no earlier one whose state it could scale.
    yield from (router.router_states_scale.data for router in routers[:1])


@pack.wrap(
    "sglang.srt.model_loader.loader:_initialize_model",
    order=2,
    reason="Some models have parameters that they never use, such as the keys' weights in a layer that reads "
    "another's cache. Checkpoints lack them, so they would count as missing.",
    remove_when="SGLang's models build only the parameters that they use.",
)
def fill_unused_parameters(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    model = original(*args, **kwargs)
    load_weights = model.load_weights

    def load(*args: Any, **kwargs: Any) -> Any:
        for values in _unused(model):
            values.zero_()
        return load_weights(*args, **kwargs)

    if any(True for _ in _unused(model)):
        model.load_weights = load
    return model
