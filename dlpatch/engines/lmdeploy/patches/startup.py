"""Chooses the engine, the device and the dtype, and checks the options."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import reduce
from typing import TYPE_CHECKING, Any

from dlpatch.engines.lmdeploy import arguments
from dlpatch.engines.lmdeploy.disaggregation import responses
from dlpatch.engines.lmdeploy.options import (
    DEFAULT_DEVICE,
    device_type_for,
    fit_config,
    refuse_features,
    without_int8_policy,
)
from dlpatch.engines.lmdeploy.pack import RECURRENT_STATE, SPARSE_ATTENTION, pack
from dlpatch.engines.lmdeploy.support import SUPPORT
from dlpatch.engines.shared import active
from dlpatch.engines.shared.arguments import changed_fields
from dlpatch.engines.shared.gguf import refuse_gguf
from dlpatch.engines.shared.models import LAYER_KINDS, layer_kinds
from dlpatch.engines.shared.releases import is_installed
from dlpatch.engines.shared.resources.defaults import as_default
from dlpatch.engines.shared.torchvision_schemas import declare_torchvision_schemas

if TYPE_CHECKING:
    from argparse import Action, Namespace

    from lmdeploy.messages import PytorchEngineConfig
    from lmdeploy.pytorch.check_env.torch import TorchChecker

_OPEN_DEVICE_LIST = "lmdeploy lets a package register a device type."
_FLOAT32 = "lmdeploy accepts dtype='float32'."
_DROPS_OPTIONS = "TurboMind's options are dropped without a word, also those that change the answers."
_NAMES_DROPPED_OPTIONS = "lmdeploy names the options that its PyTorch engine lacks."
_BATCH_SIZE_OF_UNKNOWN_DEVICE = 128
# Only from 0.18 on does a backend lay out the states and the indexer's cache.
_NEWER_KINDS = {"recurrent_state": RECURRENT_STATE, "sparse_attention": SPARSE_ATTENTION}

declare_torchvision_schemas(pack)


@pack.replace(
    "lmdeploy.archs:autoget_backend",
    independent="It only decides whether TurboMind can run the model.",
    reason="lmdeploy prefers TurboMind, which runs only on NVIDIA GPUs, wherever its library loads.",
    remove_when="lmdeploy looks for a GPU before it chooses TurboMind.",
)
def choose_pytorch_engine(*args: Any, **kwargs: Any) -> str:
    return "pytorch"


@pack.wrap(
    "lmdeploy.archs:get_model_arch",
    reason="A GGUF checkpoint fails in the loader of the model's config, with an error that hides the cause.",
    remove_when="dlpatch reads GGUF.",
)
def refuse_gguf_model(original: Callable[..., Any], model_path: str, *args: Any, **kwargs: Any) -> Any:
    refuse_gguf(SUPPORT, model_path)
    return original(model_path, *args, **kwargs)


@pack.wrap(
    "lmdeploy.archs:get_model_arch",
    reason="A model that cannot run fails first in a check for a CUDA library, or in its tokenizer.",
    remove_when="dlpatch runs these models.",
)
def refuse_models(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    architecture, config = original(*args, **kwargs)
    if config.model_type == "deepseek_v4":
        SUPPORT.refuse(
            "DeepSeek-V4's compressed sparse attention",
            "The adapter lacks lmdeploy's ops V4Compressor, V4Indexer and V4Attention, and their caches. "
            "Use vLLM for this model.",
        )
    for kind in _NEWER_KINDS.keys() & layer_kinds(config):
        if is_installed("lmdeploy", "<0.18"):
            SUPPORT.refuse(
                f"{LAYER_KINDS[kind].lower()} before release 0.18", "Install lmdeploy 0.18 or later."
            )
        _NEWER_KINDS[kind].require()
    return architecture, config


@pack.wrap(
    "lmdeploy.messages:PytorchEngineConfig.__post_init__",
    reason="The config knows four device types and no float32, and its default device is CUDA.",
    remove_when=_OPEN_DEVICE_LIST,
)
def accept_vendor(original: Callable[[Any], None], self: PytorchEngineConfig) -> None:
    device_type, dtype = device_type_for(active.context(), self.device_type), self.dtype
    self.device_type, self.dtype = DEFAULT_DEVICE, "auto" if dtype == "float32" else dtype
    original(self)
    self.device_type, self.dtype = device_type, dtype


@pack.wrap(
    "lmdeploy.pytorch.engine.engine:Engine.from_pretrained",
    reason="Options must fit the vendor's limits, or be refused, before a process starts or a model loads.",
    remove_when="lmdeploy lets a backend check and adjust the config.",
)
def fit_options(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    from lmdeploy.messages import PytorchEngineConfig

    call = inspect.signature(original).bind(*args, **kwargs)
    config = call.arguments.get("engine_config") or PytorchEngineConfig()
    config = without_int8_policy(config, call.arguments["pretrained_model_name_or_path"])
    refuse_features(config, call.arguments.get("speculative_config"))
    arguments.report(arguments.ARGUMENTS, changed_fields(config))
    call.arguments["engine_config"] = fit_config(active.context(), config)
    responses.node.is_prefill = config.role.name == "Prefill"
    return original(*call.args, **call.kwargs)


@pack.wrap("lmdeploy.archs:autoget_backend_config", reason=_DROPS_OPTIONS, remove_when=_NAMES_DROPPED_OPTIONS)
def check_converted_config(
    original: Callable[..., Any], model_path: str, backend_config: Any = None, *args: Any, **kwargs: Any
) -> Any:
    from lmdeploy.messages import TurbomindEngineConfig

    if isinstance(backend_config, TurbomindEngineConfig):
        arguments.check_turbominds(changed_fields(backend_config))
    return original(model_path, backend_config, *args, **kwargs)


@pack.wrap(
    "lmdeploy.cli.serve:SubCliServe.api_server", reason=_DROPS_OPTIONS, remove_when=_NAMES_DROPPED_OPTIONS
)
def check_server_flags(original: Callable[[Namespace], None], args: Namespace) -> None:
    from lmdeploy.messages import TurbomindEngineConfig

    # Under data parallelism, these two say which ranks to launch.
    used = ("nnodes", "node_rank") if args.dp > 1 else ()
    defaults = vars(TurbomindEngineConfig())
    flags = (vars(args).keys() & defaults.keys()).difference(used)
    arguments.check_turbominds(name for name in sorted(flags) if vars(args)[name] != defaults[name])
    original(args)


def _with_choice(option: Action, choice: str) -> Action:
    option.choices = list(dict.fromkeys([*(option.choices or ()), choice]))
    return option


@pack.wrap(
    "lmdeploy.cli.utils:ArgumentHelper.device",
    reason="--device has a fixed list of choices.",
    remove_when=_OPEN_DEVICE_LIST,
)
def offer_vendor(original: Callable[..., Action], *args: Any, **kwargs: Any) -> Action:
    return _with_choice(original(*args, **kwargs), active.context().vendor.name)


@pack.wrap("lmdeploy.cli.utils:ArgumentHelper.dtype", reason="--dtype has no float32.", remove_when=_FLOAT32)
def offer_float32(original: Callable[..., Action], *args: Any, **kwargs: Any) -> Action:
    return _with_choice(original(*args, **kwargs), "float32")


@pack.wrap(
    "lmdeploy.cli.utils:ArgumentHelper.model_format",
    reason="--model-format lists only the formats that TurboMind reads.",
    remove_when="lmdeploy lets a backend name its formats.",
)
def offer_formats(original: Callable[..., Action], *args: Any, **kwargs: Any) -> Action:
    formats = ("modelslim", "ascend", "compressed-tensors", "smooth_quant")
    return reduce(_with_choice, formats, original(*args, **kwargs))


@pack.wrap(
    "lmdeploy.utils:get_max_batch_size",
    reason="It asks CUDA for the GPU's name, and asserts that it knows the device type.",
    remove_when=_OPEN_DEVICE_LIST,
)
def default_batch_size(original: Callable[[str], int], device_type: str) -> float:
    try:
        return as_default(original(device_type_for(active.context(), device_type)))
    except AssertionError:
        return as_default(_BATCH_SIZE_OF_UNKNOWN_DEVICE)


@pack.replace(
    "lmdeploy.utils:is_bf16_supported",
    independent="It only probes the device.",
    reason="It asks CUDA, or answers from a fixed list that ignores the chip.",
    remove_when=_OPEN_DEVICE_LIST,
)
def bfloat16_from_limits(device_type: str = DEFAULT_DEVICE) -> bool:
    return "bfloat16" in active.context().limits.dtypes


@pack.replace(
    "lmdeploy.utils:try_import_deeplink",
    independent="It only imports another vendor layer.",
    reason="lmdeploy exits without dlinfer on the devices that it knows. With it, both would patch.",
    remove_when=_OPEN_DEVICE_LIST,
)
def leave_dlinfer_out(device_type: str) -> None:
    # The vendor's libraries load here, where dlinfer's would.
    _ = active.context().device


@pack.wrap(
    "lmdeploy.pytorch.check_env.torch:TorchChecker.check",
    reason="The start-up check adds two tensors on CUDA, whatever the device.",
    remove_when="The check runs on the configured device.",
)
def check_vendor_device(original: Callable[[Any], None], self: TorchChecker) -> None:
    self.device = active.context().device.torch_device
    original(self)
