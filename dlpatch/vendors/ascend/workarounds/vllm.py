"""Patches for vLLM on Ascend."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from dlpatch.env import logger
from dlpatch.packs.pack import Pack
from dlpatch.vendors.ascend.workarounds import vllm_settings
from dlpatch.vendors.ascend.workarounds.collectives import declare_collectives

if TYPE_CHECKING:
    from argparse import Namespace

    from vllm.engine.arg_utils import EngineArgs

pack = Pack("ascend_vllm", engine="vllm")
declare_collectives(pack)

_THREADS = "enable_multithread_load"


@pack.wrap(
    "vllm.engine.arg_utils:EngineArgs.create_engine_config",
    reason="Launch commands for Ascend carry vllm-ascend's settings, some of which change the results.",
    remove_when="Those settings have become vLLM's.",
)
def rival_settings(original: Callable[..., Any], self: EngineArgs, *args: Any, **kwargs: Any) -> Any:
    given = self.additional_config
    if not isinstance(given, dict):
        return original(self, *args, **kwargs)
    # The adapter reports the keys that are left.
    self.additional_config = {key: value for key, value in given.items() if key not in vllm_settings.KEYS}
    try:
        config = original(self, *args, **kwargs)
    finally:
        self.additional_config = given
    vllm_settings.refuse_other_results(given)
    given = vllm_settings.take_int8_caches(given, config)
    for name, value in vllm_settings.variables(given, os.environ).items():
        os.environ.setdefault(name, value)
    for notice in vllm_settings.notices(given, os.environ):
        logger.warning(notice)
    return config


@pack.wrap(
    "vllm.entrypoints.cli.serve:ServeSubcommand.cmd",
    reason="Launch commands for Ascend were written for older releases. Newer ones infer another kind of "
    "load balancing from a rank of 0, and are stricter about the options of the loader.",
    remove_when="vllm-ascend's commands run on vLLM's newest release.",
)
def older_commands(original: Callable[..., None], args: Namespace) -> None:
    if args.data_parallel_start_rank == 0 and not args.data_parallel_hybrid_lb:
        args.data_parallel_start_rank = None
    if args.data_parallel_rank == 0 and args.data_parallel_size == 1:
        args.data_parallel_rank = None
    if isinstance(args.model_loader_extra_config, dict):
        _fit_loader(args, args.model_loader_extra_config)
    original(args)


def _fit_loader(args: Namespace, loader: dict[str, Any]) -> None:
    if isinstance(text := loader.get(_THREADS), str):
        loader[_THREADS] = {"true": True, "false": False}.get(text.strip().lower(), text)
    if loader.get(_THREADS) is True and args.safetensors_load_strategy == "prefetch":
        logger.warning("`safetensors_load_strategy` has no effect with `%s`.", _THREADS)
        args.safetensors_load_strategy = "lazy"
