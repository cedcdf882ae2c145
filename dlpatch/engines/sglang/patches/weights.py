"""Makes SGLang load all of a checkpoint, or refuse it."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from dlpatch.engines.sglang.pack import pack

if TYPE_CHECKING:
    from sglang.srt.configs.load_config import LoadConfig
    from sglang.srt.configs.model_config import ModelConfig
    from sglang.srt.layers.quantization.base_config import QuantizationConfig
    from sglang.srt.model_loader.loader import DefaultModelLoader

_LOADER = "sglang.srt.model_loader.loader"


@pack.wrap(
    f"{_LOADER}:DefaultModelLoader.load_model",
    reason="SGLang drops the tensors that it has no place for, and leaves parameters unset.",
    remove_when="SGLang accounts for every tensor, and for every part of a parameter.",
)
def check_weights(
    original: Callable[..., Any], self: DefaultModelLoader, *, model_config: ModelConfig, **kwargs: Any
) -> Any:
    from dlpatch.engines.shared.overrides import overridden
    from dlpatch.engines.shared.weights.check import WeightCheck

    # Only this call is the first load. Later ones update a running model, perhaps in part.
    load = self.load_weights_and_postprocess

    def checked(model: Any, *args: Any) -> None:
        with WeightCheck(
            model, model_config.hf_config, generates=model_config.is_generation
        ).in_load_weights():
            load(model, *args)

    with overridden(self, "load_weights_and_postprocess", checked):
        return original(self, model_config=model_config, **kwargs)


@pack.wrap(
    f"{_LOADER}:DefaultModelLoader.load_model",
    reason="With a tied config, SGLang drops a head that differs from the embedding.",
    remove_when="SGLang compares the two, as transformers does.",
)
def untie_own_head(
    original: Callable[..., Any], self: DefaultModelLoader, *, model_config: ModelConfig, **kwargs: Any
) -> Any:
    from dlpatch.engines.shared.weights import heads

    def list_files() -> Any:
        return self._prepare_weights(model_config.model_path, model_config.revision, True)[1]

    heads.untie_own_head(model_config.hf_config, list_files)
    return original(self, model_config=model_config, **kwargs)


@pack.wrap(
    f"{_LOADER}:_initialize_model",
    reason="ModelSlim's smoothing gives biases to norms and projections that SGLang builds without.",
    remove_when="A quantisation config can add parameters to any layer.",
)
def smoothing_biases(
    original: Callable[..., Any],
    model_config: ModelConfig,
    load_config: LoadConfig,
    quant_config: QuantizationConfig | None = None,
) -> Any:
    from dlpatch.engines.shared.weights.biases import add_biases

    model = original(model_config, load_config, quant_config)
    if checkpoint := getattr(quant_config, "checkpoint", None):
        add_biases(model, checkpoint)
    return model
