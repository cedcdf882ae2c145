"""Makes lmdeploy load all of a checkpoint, float or quantised, or refuse it."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dlpatch.engines.lmdeploy.pack import pack
from dlpatch.engines.lmdeploy.patches.training import require_release
from dlpatch.engines.shared import active

if TYPE_CHECKING:
    from lmdeploy.pytorch.config import MiscConfig
    from lmdeploy.pytorch.engine.model_agent.agent import BaseModelAgent
    from lmdeploy.pytorch.nn.embedding import ParallelEmbedding
    from lmdeploy.pytorch.weight_loader.model_weight_loader import ModelWeightLoader

    from dlpatch.engines.shared.quantised.load import QuantisedLoad
    from dlpatch.engines.shared.weights.check import WeightCheck

_LOADER = "lmdeploy.pytorch.weight_loader.model_weight_loader:ModelWeightLoader"
_BUILD_MODEL = "lmdeploy.pytorch.engine.model_agent:BaseModelAgent.build_model"
_BACKEND_READS = "lmdeploy lets a backend read a quantised checkpoint."


@pack.wrap(
    "lmdeploy.pytorch.engine.executor:build_executor",
    reason="lmdeploy takes `model_format` as an order to quantise the weights. Here it only names the "
    "checkpoint's format, and a checkpoint that cannot load is refused before the ranks start.",
    remove_when=_BACKEND_READS,
)
def checkpoint_format(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    from dlpatch.checkpoints.checkpoint import Checkpoint

    arguments = inspect.signature(original).bind(*args, **kwargs).arguments
    config: MiscConfig = arguments["misc_config"]
    if config.empty_init:
        require_release("`empty_init`")
    # `hf` is TurboMind's word for a checkpoint as it comes from the hub.
    option, config.model_format = None if config.model_format == "hf" else config.model_format, None
    if checkpoint := Checkpoint.open(Path(arguments["model_path"])):
        checkpoint.description.check_option(option, "model_format")
    return original(*args, **kwargs)


@pack.wrap(
    "lmdeploy.pytorch.config:ModelConfig.from_hf_config",
    reason="lmdeploy builds layers of its own for the few formats that it knows, and rejects the others. "
    "dlpatch loads them all into the float model.",
    remove_when=_BACKEND_READS,
)
def build_float_model(
    original: Callable[..., Any], cls: type, hf_config: Any, *args: Any, **kwargs: Any
) -> Any:
    from transformers import PretrainedConfig

    configs = [hf_config]
    for config in configs:
        vars(config).pop("quantization_config", None)
        configs += [part for part in vars(config).values() if isinstance(part, PretrainedConfig)]
    return original(cls, hf_config, *args, **kwargs)


@pack.wrap(
    _BUILD_MODEL,
    reason="The float model of a quantised checkpoint may not fit in the device's memory.",
    remove_when=_BACKEND_READS,
)
def hold_places(original: Callable[[Any], None], self: BaseModelAgent) -> None:
    from dlpatch.checkpoints.description import describe_folder
    from dlpatch.engines.lmdeploy.layers.quantised import holding_places

    with holding_places() if describe_folder(Path(self.model_path)) else nullcontext():
        original(self)


@pack.wrap(
    f"{_LOADER}.__init__",
    reason="lmdeploy finds weights only under transformers' file names. ModelSlim and GPTQ have their own.",
    remove_when=_BACKEND_READS,
)
def find_quantised_files(
    original: Callable[..., None], self: ModelWeightLoader, model_path: str, prefix: str | None = None
) -> None:
    from dlpatch.checkpoints.description import describe_folder
    from dlpatch.checkpoints.files import weight_files

    if describe_folder(Path(model_path)) is None:
        original(self, model_path, prefix)
        return
    files = weight_files(Path(model_path))
    self.model_path, self._prefix, self._shard_paths = model_path, prefix, tuple(map(str, files))
    self._weight_type = "safetensors" if files[0].suffix == ".safetensors" else "pytorch"


@pack.wrap(
    f"{_LOADER}.load_model_weights",
    reason="lmdeploy leaves the parameters unset that a checkpoint lacks, and drops some tensors.",
    remove_when="lmdeploy accounts for every tensor, and for every part of a parameter.",
)
def check_weights(
    original: Callable[..., None], self: ModelWeightLoader, model: Any, *args: Any, **kwargs: Any
) -> None:
    from dlpatch.checkpoints.checkpoint import Checkpoint
    from dlpatch.engines.lmdeploy.decoding.drafters import ready_for_load
    from dlpatch.engines.lmdeploy.layers.quantised import begin_load, keep_parameters, use_packings
    from dlpatch.engines.shared.overrides import overridden

    checkpoint = Checkpoint.open(Path(self.model_path))
    quantised = begin_load(model, checkpoint, active.context()) if checkpoint else None
    ready_for_load(model, is_quantised=bool(quantised))
    check = new_check(model, quantised)
    read_file = self._get_weights_iterator
    if not quantised and "bfloat16" not in active.context().limits.dtypes:
        read_file = partial(_widened, read_file)
    with (
        overridden(self, "_get_weights_iterator", lambda path: check.watch(read_file(path))),
        check.loading(),
    ):
        original(self, model, *args, **kwargs)
    if quantised:
        use_packings(model)
        keep_parameters(model)
        vars(model)["dlpatch_quantised_load"] = quantised


def new_check(model: Any, quantised: QuantisedLoad | None = None) -> WeightCheck:
    from dlpatch.engines.lmdeploy.decoding.drafters import is_drafter
    from dlpatch.engines.shared.weights.check import WeightCheck

    generates = not type(model).__name__.endswith(("RewardModel", "Classification"))
    # These layers of latent attention are made from `kv_b_proj`, in newer releases after the load.
    derived = (".kc.weight", ".vc.weight")
    config = getattr(model, "config", None)
    return WeightCheck(
        model, config, generates=generates, is_drafter=is_drafter(model), derived=derived, quantised=quantised
    )


def _widened(read_file: Callable[[str], Iterable[tuple[str, Any]]], path: str) -> Iterator[tuple[str, Any]]:
    """Some loaders compute with a tensor on the device before they convert it, and 310P has no bfloat16."""
    import torch

    for name, tensor in read_file(path):
        yield name, tensor.float() if tensor.dtype is torch.bfloat16 else tensor


@pack.wrap(
    _BUILD_MODEL,
    reason="With a tied config, lmdeploy drops a head that differs from the embedding.",
    remove_when="lmdeploy compares the two, as transformers does.",
)
def untie_own_head(original: Callable[[Any], None], self: BaseModelAgent) -> None:
    from lmdeploy.pytorch.weight_loader.model_weight_loader import ModelWeightLoader

    from dlpatch.engines.shared.weights import heads

    if heads.untie_own_head(
        self.model_config.hf_config, lambda: ModelWeightLoader(self.model_path)._shard_paths
    ):
        self.model_config.tie_word_embeddings = False
    original(self)


@pack.wrap(
    "lmdeploy.pytorch.nn.embedding:ParallelEmbedding.weight_loader",
    versions=">=0.12",
    reason="lmdeploy sets the embedding of the padding token to zero. In many models that token also ends a "
    "turn, and transformers keeps what the checkpoint holds.",
    remove_when="lmdeploy keeps that row.",
)
def keep_padding_embedding(
    original: Callable[..., None], self: ParallelEmbedding, *args: Any, **kwargs: Any
) -> None:
    self.padding_idx = None
    original(self, *args, **kwargs)
