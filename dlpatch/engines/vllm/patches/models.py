"""Changes how vLLM chooses, builds and loads a model."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from dlpatch.engines.shared.models import layer_kinds, naming_missing_fields, undo_for
from dlpatch.engines.shared.overrides import overridden
from dlpatch.engines.vllm.lean import limits as lean_limits
from dlpatch.engines.vllm.multimodal.options import has_publishers_processor
from dlpatch.engines.vllm.pack import CACHE_GROUPS, EXPERTS, LATENT_ATTENTION, pack
from dlpatch.engines.vllm.support import SUPPORT
from dlpatch.env import logger
from dlpatch.errors import UnsupportedError

if TYPE_CHECKING:
    from vllm.config.load import LoadConfig
    from vllm.config.model import ModelConfig
    from vllm.config.vllm import VllmConfig
    from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig
    from vllm.model_executor.models.registry import _ModelRegistry

# vLLM's own classes for these launch Triton kernels, or read only a config for the publisher's own code.
_BETTER_IN_TRANSFORMERS = ("beam", "cosmos3_edge", "flint", "kimi_k25", "molmo2", "muse_spark")
_OWN_CLASSES = "Those classes are made of vLLM's common layers, and read transformers' configs."


@pack.wrap(
    "vllm.transformers_utils.config:get_config",
    versions="<0.35",
    reason="A model that only later releases can serve often fails first in the import of a CUDA library.",
    remove_when="Releases before 0.35 leave the support window.",
)
def refuse_models(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    config = original(*args, **kwargs)
    for key in layer_kinds(config):
        raise UnsupportedError(lean_limits.refusal(key, "0.35"))
    return config


@pack.wrap(
    "vllm.model_executor.models.registry:_ModelRegistry.inspect_model_cls",
    reason="vLLM's own classes for some architectures need a GPU, or fail on what transformers saves.",
    remove_when=_OWN_CLASSES,
)
def prefer_transformers(
    original: Callable[..., Any], self: _ModelRegistry, architectures: Any, model_config: ModelConfig
) -> Any:
    config = model_config.hf_config
    is_of_transformers = type(config).__module__.startswith("transformers.models.")
    if (
        model_config.model_impl == "auto"
        and is_of_transformers
        and config.model_type in _BETTER_IN_TRANSFORMERS
        and not has_publishers_processor(model_config)
    ):
        model_config.model_impl = "transformers"
    return original(self, architectures, model_config)


@pack.build(
    "vllm.transformers_utils.config:_CONFIG_REGISTRY",
    reason="vLLM has configs of its own for some of those models, which transformers' classes cannot read.",
    remove_when=_OWN_CLASSES,
)
def transformers_configs(original: dict[str, Any]) -> dict[str, Any]:
    from transformers import CONFIG_MAPPING

    dropped = [
        name
        for name in original
        if name.startswith(("beam", "dots3_note", "flint", "muse_spark")) and name in CONFIG_MAPPING
    ]
    return type(original)({name: value for name, value in original.items() if name not in dropped})


_GEMMA4_CONFIG = "vllm.model_executor.models.config:Gemma4Config.verify_and_update_config"


@pack.replace(
    _GEMMA4_CONFIG,
    feature=pack.feature("Gemma 4", entries=[_GEMMA4_CONFIG]),
    reason="For heads of two sizes, it chooses one of vLLM's own attention backends.",
    remove_when="vLLM leaves that choice to the platform.",
)
def gemma4_backend(vllm_config: VllmConfig) -> None:
    """Does nothing, because each layer gets the kernel for its own size."""


@pack.wrap(
    "vllm.model_executor.model_loader.utils:initialize_model",
    reason="The binder must know what each layer was built with, and a layer keeps only some of it.",
    remove_when="vLLM's layers keep their arguments.",
)
def record_layer_arguments(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    from dlpatch.engines.shared.layers.binder import recording_arguments
    from dlpatch.engines.vllm.layers.binding import BINDINGS

    with recording_arguments(BINDINGS), naming_missing_fields(SUPPORT):
        return original(*args, **kwargs)


@pack.replace(
    "vllm.v1.attention.backends.mla.prefill.selector:get_mla_prefill_backend",
    feature=LATENT_ATTENTION,
    independent="It only chooses among vLLM's own backends.",
    reason="Every latent attention layer builds a prefill backend, and all of vLLM's need CUDA libraries.",
    remove_when="Releases before 0.32, whose platform cannot name that backend, leave the support window.",
)
def latent_prefill(vllm_config: VllmConfig) -> type:
    from dlpatch.engines.vllm.layers.attention import NoPrefillBackend

    return NoPrefillBackend


@pack.replace(
    "vllm.config.model:ModelConfig._verify_quantization",
    independent="It chooses among vLLM's own methods, and dlpatch reads the checkpoint itself.",
    reason="vLLM rejects `--quantization ascend`, and does not see ModelSlim's description.",
    remove_when="vLLM asks the platform for a checkpoint's format.",
)
def checkpoint_format(self: ModelConfig) -> None:
    from dlpatch.engines.vllm.layers.description import description_of
    from dlpatch.engines.vllm.support import SUPPORT

    description = description_of(self)
    if getattr(self, "quantization_config", None) or (self.quantization and not description):
        SUPPORT.require("quantising_at_load")
    if description:
        description.check_option(self.quantization)
        self.quantization = description.format


@pack.replace(
    "vllm.config.vllm:VllmConfig._get_quantization_config",
    independent="It chooses among vLLM's own methods, and dlpatch reads the checkpoint itself.",
    reason="vLLM's quantisation methods end in CUDA kernels, and it does not know ModelSlim's format.",
    remove_when="vLLM asks the platform for a checkpoint's quantisation config.",
)
def quantised_checkpoints(model_config: ModelConfig, load_config: LoadConfig) -> Any:
    from dlpatch.checkpoints.formats import READERS
    from dlpatch.engines.vllm.layers.description import description_of
    from dlpatch.engines.vllm.layers.quantised import CheckpointConfig
    from dlpatch.engines.vllm.support import SUPPORT

    if not model_config.quantization or (description := description_of(model_config)) is None:
        return None
    # What the settings alone show is refused now, before the weights are downloaded.
    READERS[description.format](description)
    if load_config.load_format == "dummy":
        logger.warning("With load_format=dummy, the random weights are not quantised.")
        return None
    if load_config.load_format in ("sharded_state", "runai_streamer_sharded", "tensorizer"):
        SUPPORT.refuse(f"a quantised checkpoint with load_format={load_config.load_format}", "Leave it out.")
    return CheckpointConfig(description)


@pack.model_registry("vllm.model_executor.models.registry:ModelRegistry")
def register_model(registry: _ModelRegistry, architecture: str, implementation: str) -> Callable[[], None]:
    undo = undo_for(registry.models, architecture)
    registry.register_model(architecture, implementation)
    return undo


pack.model(
    "PanguProMoEForCausalLM",
    "dlpatch.engines.vllm.models.pangu:PanguProMoEForCausalLM",
    versions=">=0.35",
    reason="Neither vLLM nor transformers has this architecture.",
    remove_when="vLLM has this architecture.",
)


@pack.wrap(
    "vllm.model_executor.layers.fused_moe.config:FusedMoEConfig.__post_init__",
    versions=CACHE_GROUPS,
    feature=EXPERTS,
    reason="It allows experts without a gate, as in Nemotron-H and Ergo, only on platforms that it knows.",
    remove_when="vLLM asks the platform whether it has such experts.",
)
def allow_ungated_experts(original: Callable[[Any], None], self: FusedMoEConfig) -> None:
    from vllm.platforms import current_platform

    if self.is_act_and_mul:
        return original(self)
    with overridden(current_platform, "is_xpu", lambda: True):
        return original(self)
