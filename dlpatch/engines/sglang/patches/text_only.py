"""Patches that let `--language-model-only` serve the language model of any model that has encoders."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING, Any

from dlpatch.engines.sglang.pack import pack
from dlpatch.engines.shared.overrides import overridden

if TYPE_CHECKING:
    from sglang.srt.configs.model_config import ModelConfig

_FOR_ALL = "SGLang leaves out the encoders of every model for that option."
#: Parts of encoders that have none of the usual words in their names.
_OTHER_PARTS = ("mlp_AR", "patch_merger")
_ENCODER_CLASS = re.compile(r"(Vision|Audio|Projector|Resampler)(?!.*For[A-Z])")


class _Everything(tuple[str, ...]):
    def __contains__(self, item: object) -> bool:
        return True


@pack.wrap(
    "sglang.srt.arg_groups.model_hook:handle_language_model_only",
    reason="SGLang takes `--language-model-only` for a few architectures.",
    remove_when=_FOR_ALL,
)
def text_only_for_all(original: Callable[[Any], None], server_args: Any) -> None:
    with overridden(type(server_args), "LANGUAGE_MODEL_ONLY_ARCHITECTURES", _Everything()):
        original(server_args)


@pack.wrap(
    "sglang.srt.model_loader.loader:_initialize_model",
    reason="Most models build and load their encoders also when they will only get text.",
    remove_when=_FOR_ALL,
)
def leave_out_encoders(
    original: Callable[..., Any], model_config: ModelConfig, *args: Any, **kwargs: Any
) -> Any:
    import torch

    if model_config.is_multimodal:
        return original(model_config, *args, **kwargs)
    with ExitStack() as stack:
        for encoder in _encoder_classes(model_config):
            # The encoders are dropped below, so it does not matter if their configs lack a field.
            stack.enter_context(overridden(encoder, "__init__", _forgiving(encoder.__init__)))
        model = original(model_config, *args, **kwargs)
    encoders = [name for name, _ in model.named_modules() if _is_of_encoder(name)]
    for name in encoders:
        parent, _, leaf = name.rpartition(".")
        if not _is_of_encoder(parent):
            # Some loaders ask an encoder for its parameters, or hand it its weights, of which there are none.
            empty = torch.nn.Identity()
            vars(empty)["load_weights"] = lambda weights: None
            setattr(model.get_submodule(parent), leaf, empty)
    if encoders or model_config.hf_config is not model_config.hf_text_config:
        load_weights = model.load_weights

        def load_language_model(weights: Iterable[tuple[str, Any]]) -> Any:
            return load_weights(item for item in weights if not _is_of_encoder(item[0]))

        model.load_weights = load_language_model
    return model


def _encoder_classes(model_config: ModelConfig) -> set[Any]:
    import torch
    from sglang.srt.model_loader.utils import get_model_architecture

    members = vars(sys.modules[get_model_architecture(model_config)[0].__module__]).items()
    classes = (value for name, value in members if _ENCODER_CLASS.search(name) and isinstance(value, type))
    return {value for value in classes if issubclass(value, torch.nn.Module)}


def _forgiving(initialise: Callable[..., None]) -> Callable[..., None]:
    def forgiving(self: Any, *args: Any, **kwargs: Any) -> None:
        with suppress(AttributeError):
            initialise(self, *args, **kwargs)

    return forgiving


def _is_of_encoder(name: str) -> bool:
    from dlpatch.engines.shared.weights import names

    # A decoder layer may have parts for the tokens of images. They stay.
    return any(part in name for part in _OTHER_PARTS) or (
        names.is_in_tower(name) and names.decoder_layer(f"{name}.") is None
    )
