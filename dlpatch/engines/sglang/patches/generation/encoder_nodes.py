"""Patches for `--encoder-only`, a server that has no model runner and only turns images into embeddings."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from dlpatch.engines.sglang.pack import pack
from dlpatch.engines.sglang.support import SUPPORT
from dlpatch.engines.shared import active
from dlpatch.engines.shared.overrides import overridden
from dlpatch.engines.shared.releases import is_installed
from dlpatch.engines.shared.resources import loopback

if TYPE_CHECKING:
    from sglang.srt.configs.model_config import ModelConfig

_RELEASES = ">=0.5.23"
_NODES = pack.feature("encoders on nodes of their own")
_SCOPE: dict[str, Any] = {"versions": _RELEASES, "feature": _NODES}
# An encoder node prepares images with code of its own, which is compared with transformers only for these.
_ARCHITECTURES = ("Qwen2_5_VLForConditionalGeneration", "Qwen3VLForConditionalGeneration")


@pack.wrap(
    "sglang.srt.arg_groups.pd_disaggregation_hook:handle_encoder_disaggregation",
    reason="Mooncake would move embeddings between CUDA buffers, and other models may get other pixels.",
    remove_when="SGLang prepares images for an encoder node as it does for one server.",
)
def check_encoder_nodes(original: Callable[..., None], server_args: Any) -> None:
    from sglang.srt.arg_groups.model_override_base import model_config_of

    if server_args.encoder_only or server_args.language_only:
        architecture = model_config_of(server_args).hf_config.architectures[0]
        causes = {
            "before release 0.5.23": not is_installed("sglang", _RELEASES),
            f"for {architecture}": architecture not in _ARCHITECTURES,
            "over Mooncake": server_args.encoder_transfer_backend == "mooncake",
            "with several ranks": server_args.encoder_only and server_args.tp_size * server_args.dp_size > 1,
        }
        for cause in filter(causes.get, causes):
            SUPPORT.refuse(f"an encoder node {cause}", "Serve the whole model from one server.")
    original(server_args)


@pack.wrap(
    "sglang.srt.disaggregation.encoder.server:MMEncoder.__init__",
    reason="Without a model runner, nothing binds the device or puts the tower on the kernels.",
    remove_when="SGLang hands the loaded model to the platform.",
    **_SCOPE,
)
def bind_encoder(original: Callable[..., None], self: Any, *args: Any, **kwargs: Any) -> None:
    from sglang.srt.disaggregation.encoder import server
    from sglang.srt.runtime_context import get_device

    from dlpatch.engines.sglang.layers.binding import bindings_for
    from dlpatch.engines.shared.layers.binder import bind_model, recording_arguments

    context, load = active.context(), server.load_model
    context.device.bind(get_device().base_gpu_id, 1)

    def load_and_bind(*, model_config: ModelConfig, **others: Any) -> Any:
        bindings = bindings_for(model_config)
        with recording_arguments(bindings):
            model = load(model_config=model_config, **others)
        bind_model(model, bindings, context, model_config.dtype)
        return model

    kwargs["dist_init_method"] = loopback.rendezvous(kwargs["dist_init_method"])
    with overridden(server, "load_model", load_and_bind), loopback.one_host(launcher_has_store=False):
        original(self, *args, **kwargs)


@pack.wrap(
    "sglang.srt.model_loader.loader:DefaultModelLoader._get_all_weights",
    reason="The check of the weights would refuse the tensors of a language model that is not built.",
    remove_when="An encoder node reads only the tensors of its tower.",
    **_SCOPE,
)
def only_tower_weights(
    original: Callable[..., Iterable[Any]], self: Any, model_config: ModelConfig, *args: Any, **kwargs: Any
) -> Any:
    from dlpatch.engines.shared.weights import names

    is_encoder = getattr(model_config.hf_config, "encoder_only", False)
    for name, tensor in original(self, model_config, *args, **kwargs):
        if not is_encoder or names.is_in_tower(name):
            yield name, tensor
