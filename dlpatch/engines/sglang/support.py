"""What the adapter does not run, each refused by name before any worker starts."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

import dlpatch
from dlpatch.engines.shared import active
from dlpatch.errors import UnsupportedError

#: Options that must keep SGLang's default, by the feature that they turn on.
REFUSED_OPTIONS = {
    "speculative decoding": ("speculative_algorithm",),
    "LoRA": ("enable_lora", "lora_paths"),
    "pipeline parallelism": ("pp_size",),
    "data parallelism": ("dp_size", "attn_dp_size", "enable_dp_attention", "moe_dp_size", "dwdp_size"),
    "expert parallelism": ("ep_size", "moe_a2a_backend", "enable_eplb", "elastic_ep_backend"),
    "context parallelism": ("dcp_size", "attn_cp_size", "enable_prefill_cp", "enable_layernorm_sp"),
    "several nodes": ("nnodes", "use_ray"),
    "prefill/decode disaggregation": ("disaggregation_mode", "encoder_only", "enable_pdmux"),
    "batch overlap": ("enable_two_batch_overlap", "enable_single_batch_overlap"),
    "a quantised cache": ("kv_cache_dtype",),
    "another cache layout": ("enable_unified_memory", "enable_page_major_kv_layout"),
    "cache offloading": (
        "enable_hierarchical_cache",
        "enable_hisparse",
        "enable_lmcache",
        "enable_flexkv",
        "enable_unified_cache_external_linker",
    ),
    "weight offloading": (
        "cpu_offload_gb",
        "offload_group_size",
        "enable_paged_experts",
        "enable_memory_saver",
    ),
    "torch.compile": ("enable_torch_compile",),
    "deterministic inference": ("enable_deterministic_inference", "rl_on_policy_target"),
    "diffusion decoding": ("dllm_algorithm",),
    "watermarking": ("enable_watermark",),
    "multi-item scoring": ("enable_mis",),
    "a float32 output head": ("enable_fp32_lm_head",),
    "returning routed experts": ("enable_return_routed_experts",),
    "another kernel library": (
        "attention_backend",
        "prefill_attention_backend",
        "decode_attention_backend",
        "moe_runner_backend",
        "enforce_shared_experts_fusion",
    ),
}
_ACCEPTED_VALUES = {
    "attention_backend": ("dlpatch",),
    "moe_a2a_backend": ("none",),
    "sampling_backend": (None, "pytorch"),
    "grammar_backend": (None, "xgrammar", "none"),
}

#: Traits of SGLang's model config, and the op that each would need.
_MISSING_OPS: dict[str, Callable[[Any], Any]] = {
    "a vision or audio encoder": lambda config: config.is_multimodal,
    "cross attention": lambda config: config.is_encoder_decoder,
    "chunked local attention": lambda config: config.attention_chunk_size,
    "attention sinks": lambda config: getattr(config, "has_attention_sinks", False),
    "sparse attention": lambda config: getattr(config.hf_text_config, "index_topk", None),
    "ALiBi": lambda config: getattr(config, "use_alibi", False),
}


def refuse(what: str, why: str) -> NoReturn:
    raise UnsupportedError(f"dlpatch does not support {what} in SGLang: {why}.")


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _isolates_cached_prefills() -> bool:
    patches = dlpatch.status().patches
    return any(patch.id == "sglang.isolate_cached_prefill" and patch.state != "skipped" for patch in patches)


def check_options(args: Any) -> None:
    """`args` is a ServerArgs as the user gave it. An option that a release lacks counts as unset."""
    defaults = type(args)(model_path=args.model_path)
    for feature, names in REFUSED_OPTIONS.items():
        for name in names:
            value = getattr(args, name, None)
            if value and value not in (getattr(defaults, name), *_ACCEPTED_VALUES.get(name, ())):
                refuse(feature, f"leave out {_flag(name)}")
    limits, device = active.context().limits, active.context().device
    aliases = {"half": "float16", "float": "float32", "auto": limits.dtypes[0]}
    choices: dict[str, tuple[Any, tuple[Any, ...]]] = {
        "sampling_backend": (args.sampling_backend, _ACCEPTED_VALUES["sampling_backend"]),
        "grammar_backend": (args.grammar_backend, _ACCEPTED_VALUES["grammar_backend"]),
        "device": (args.device and args.device.split(":")[0], (None, device.type)),
        "dtype": (aliases.get(args.dtype, args.dtype), limits.dtypes),
        "page_size": (args.page_size, (None, *(limits.block_sizes or [args.page_size]))),
    }
    for name, (value, accepted) in choices.items():
        if value not in accepted:
            takes = ", ".join(str(choice) for choice in accepted if choice is not None)
            refuse(f"{_flag(name)} {value}", f"on {active.context().vendor.name} the choices are {takes}")
    if args.enable_mixed_chunk and _isolates_cached_prefills():
        refuse("--enable-mixed-chunk", "a prefill that reads the cache has to run alone here")
    if args.tp_size > device.count():
        refuse(f"--tp-size {args.tp_size}", f"this machine holds {device.count()} ranks")


def check_model(config: Any) -> None:
    """`config` is SGLang's ModelConfig."""
    from sglang.srt.configs.hybrid_arch import mambaish_config

    for op, is_needed in {**_MISSING_OPS, "linear attention or state spaces": mambaish_config}.items():
        if is_needed(config):
            refuse(config.hf_config.architectures[0], f"it needs an op for {op}")
    if config.quantization:
        from dlpatch.engines.sglang.layers.quantised import config_class

        config_class(config.quantization)
