"""Patches that leave quantised checkpoints to dlpatch's reader. To SGLang, each is a float model."""

from __future__ import annotations

from argparse import ArgumentParser
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from dlpatch.engines.sglang import checkpoints
from dlpatch.engines.sglang.pack import pack
from dlpatch.env import logger

if TYPE_CHECKING:
    from sglang.srt.configs.load_config import LoadConfig
    from sglang.srt.configs.model_config import ModelConfig
    from sglang.srt.model_executor.model_runner_components.weight_updater import WeightUpdater

_CONFIG = "sglang.srt.configs.model_config"
_UPDATER = "sglang.srt.model_executor.model_runner_components.weight_updater:WeightUpdater"
_READS_ITSELF = "It chooses among SGLang's own methods, and dlpatch reads the checkpoint itself."
_WHEN_ASKED = "SGLang asks the platform for a checkpoint's format."


@pack.wrap(
    "sglang.srt.server_args:add_cli_args_from_dataclass",
    reason="SGLang's command line rejects `--quantization ascend`.",
    remove_when=_WHEN_ASKED,
)
def any_format_name(original: Callable[..., None], parser: ArgumentParser, *args: Any, **kwargs: Any) -> None:
    original(parser, *args, **kwargs)
    # `checkpoint_format` checks the value.
    if option := parser._option_string_actions.get("--quantization"):
        option.choices = None


@pack.wrap(
    f"{_CONFIG}:get_config",
    reason="SGLang chooses backends, checks sizes and builds models by the config's `quantization_config`.",
    remove_when=_WHEN_ASKED,
)
def hide_quantisation(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return checkpoints.hiding_quantisation(original(*args, **kwargs))


@pack.replace(
    f"{_CONFIG}:ModelConfig._verify_quantization",
    independent=_READS_ITSELF,
    reason="SGLang rejects `ascend`, does not see older ModelSlim files, and would quantise a float model.",
    remove_when=_WHEN_ASKED,
)
def checkpoint_format(self: ModelConfig) -> None:
    description = checkpoints.describe_model(self.model_path, self.revision, self.hf_config)
    if description:
        description.check_option(self.quantization)
    elif self.quantization:
        description = checkpoints.describe_at_load(self.quantization)
    self.quantization = None
    checkpoints.note_description(self, description)


@pack.replace(
    "sglang.srt.model_loader.loader:_get_quantization_config",
    independent=_READS_ITSELF,
    reason="Without a quantisation config, each layer would first take the memory of its float weights.",
    remove_when=_WHEN_ASKED,
)
def quantised_checkpoints(model_config: ModelConfig, load_config: LoadConfig) -> Any:
    if (description := checkpoints.description_of(model_config)) is None:
        return None
    from dlpatch.engines.sglang.layers.quantised import CheckpointConfig

    if load_config.load_format == "dummy":
        logger.warning("With `--load-format dummy`, the random weights are not quantised.")
        return None
    return CheckpointConfig(description)


@pack.wrap(
    f"{_UPDATER}.update_weights_from_disk",
    reason="The new tensors are read by the first checkpoint's description, and a layer that lacks one of "
    "them would silently keep its old weights.",
    remove_when="SGLang checks a new checkpoint against the loaded one before it writes any weight.",
)
def update_whole_layers(
    original: Callable[..., tuple[bool, str]], self: WeightUpdater, model_path: str, *args: Any, **kwargs: Any
) -> tuple[bool, str]:
    from sglang.srt.model_loader.loader import DefaultModelLoader

    if load := vars(self.get_model()).get("dlpatch_quantised_load"):
        loader = DefaultModelLoader(self.get_model_runner().load_config)
        folder = loader._prepare_weights(model_path, self.model_config.revision, True)[0]
        if difference := checkpoints.difference(load.checkpoint, folder):
            return False, (
                f"{model_path} cannot replace the quantised weights, since {difference}. "
                "Nothing has changed. Start the engine again with the new checkpoint."
            )
        load.drop_waiting()
    return original(self, model_path, *args, **kwargs)


@pack.wrap(
    f"{_UPDATER}.end_weight_update",
    reason="A quantised layer waits for all of its tensors, so it would silently ignore a part of them.",
    remove_when="SGLang tells a layer that an update has ended.",
)
def refuse_partial_layers(
    original: Callable[..., Any], self: WeightUpdater, *args: Any, **kwargs: Any
) -> Any:
    result = original(self, *args, **kwargs)
    if load := vars(self.get_model()).get("dlpatch_quantised_load"):
        load.end_update()
    return result
