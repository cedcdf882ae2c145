"""Patches for models with a recurrent state."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, cast

from dlpatch.engines.sglang import compat, options
from dlpatch.engines.sglang.pack import RECURRENT_LAYERS, models_calling, models_of, pack
from dlpatch.engines.shared import active
from dlpatch.engines.shared.conditions import WITHOUT_TRITON
from dlpatch.engines.shared.overrides import overridden

if TYPE_CHECKING:
    from sglang.srt.managers.schedule_batch import ScheduleBatch
    from sglang.srt.mem_cache.kv_cache_configurator import KVCacheConfigurator
    from sglang.srt.model_executor.model_runner import ModelRunner
    from torch import Tensor

    from dlpatch.engines.sglang.layers.recurrent.backend import RecurrentBackend

_SCOPE: dict[str, Any] = {"versions": compat.RECURRENT_RELEASES, "feature": RECURRENT_LAYERS}
_SPLIT = "sglang.kernels.ops.attention.triton_gdn_fused_proj:fused_qkvzba_split_reshape_cat"
_GATE = "sglang.kernels.ops.elementwise.elementwise:fused_sigmoid_mul"
_TRITON = "It launches a Triton kernel."
_HAS_TORCH = "SGLang has plain torch for it on a platform without Triton."
_BRINGS_BACKEND = "A platform can bring the backend for recurrent layers."

# The bindings take the place of this code.
for _target in (
    "layers.radix_linear_attention:RadixLinearAttention.forward",
    "layers.attention.mamba.mamba:MambaMixer2.forward",
    "layers.attention.mamba.mamba1:MambaMixer1.forward",
    "models.lfm2:Lfm2ShortConv.forward",
    "models.lfm2_moe:Lfm2MoeShortConv.forward",
):
    pack.watch(f"sglang.srt.{_target}", **_SCOPE)


@pack.add(
    "sglang.srt.layers.attention.mamba.mamba:__getattr__",
    reason="The first Mamba's module imports convolutions from here that exist only on SGLang's own devices.",
    remove_when="That module can be imported on any platform.",
    **_SCOPE,
)
def absent_convolutions(name: str) -> None:
    # Only the code that the bindings replace would call them.
    if not name.startswith("causal_conv1d_"):
        raise AttributeError(name)


@pack.wrap(
    "sglang.srt.layers.attention.attention_registry:attn_backend_wrapper",
    reason="SGLang hands recurrent layers to backends that launch Triton kernels.",
    remove_when=_BRINGS_BACKEND,
    **_SCOPE,
)
def recurrent_backend(original: Callable[..., Any], runner: ModelRunner, full_attn_backend: Any) -> Any:
    from dlpatch.engines.sglang.layers.caches import caches_of

    if caches_of(runner.model_config).states or runner.is_draft_worker:
        return full_attn_backend
    return original(runner, full_attn_backend)


@pack.wrap(
    "sglang.srt.model_executor.model_runner_components.attention_backend_setup:build_attention_backends",
    reason="A model without attention gets SGLang's backend for Mamba, whatever the platform's is.",
    remove_when=_BRINGS_BACKEND,
    **_SCOPE,
)
def backend_without_attention(original: Callable[..., Any], *, model_runner: ModelRunner) -> Any:
    from sglang.srt.configs.model_config import AttentionArch

    if model_runner.model_config.attention_arch != AttentionArch.SSM:
        return original(model_runner=model_runner)
    with overridden(model_runner.model_config, "attention_arch", AttentionArch.MHA):
        return original(model_runner=model_runner)


@pack.wrap(
    "sglang.srt.mem_cache.kv_cache_configurator:KVCacheConfigurator._build_hybrid_req_pool",
    reason="SGLang lays the states out for its own kernels, and keeps convolutions' windows in bfloat16.",
    remove_when=_BRINGS_BACKEND,
    **_SCOPE,
)
@pack.wrap(
    "sglang.srt.mem_cache.kv_cache_configurator:KVCacheConfigurator._build_hybrid_mamba_decode_req_pool",
    name="own_states_on_decode_node",
    reason="A decode node builds another pool, with states in the same layout.",
    remove_when=_BRINGS_BACKEND,
    **_SCOPE,
)
def own_states(original: Callable[..., Any], self: KVCacheConfigurator, *args: Any, **kwargs: Any) -> Any:
    from dlpatch.engines.sglang.layers.caches import caches_of
    from dlpatch.engines.sglang.layers.recurrent.backend import without_states

    config, model = self.mambaish_config, self.model_config
    params = without_states(config.mamba2_cache_params, caches_of(model).states)
    # Qwen4 has two more pools.
    no_others = overridden(type(self), "_get_ple_req_pool_kwargs", lambda _: {})
    with overridden(type(config), "mamba2_cache_params", params), no_others:
        return original(self, *args, **kwargs)


@pack.wrap(
    "sglang.srt.arg_groups.model_hook:handle_mamba_radix_cache",
    reason="With pages, SGLang caches prefixes only for models whose states its own kernels can snapshot.",
    remove_when="SGLang asks only the platform whether states can have snapshots.",
    **_SCOPE,
)
def snapshots_for_all(original: Callable[[Any, Any], None], server_args: Any, hf_config: Any) -> None:
    from sglang.srt.arg_groups import overrides
    from sglang.srt.arg_groups.model_override_base import model_config_of, resolved_view

    if not options.has_recurrent_state(model_config_of(server_args)):
        return original(server_args, hf_config)
    names = frozenset(hf_config.architectures)
    with (
        overridden(overrides, "_MAMBA_RADIX_CACHE_ARCHS", names),
        overridden(overrides, "_MAMBA_EXTRA_BUFFER_ARCHS", names),
    ):
        # SGLang leaves a few architectures out by name, whatever those lists say.
        has_radix_cache = not resolved_view(server_args).disable_radix_cache
        overrides.declare_resolution(server_args, "dlpatch", uses_mamba_radix_cache=has_radix_cache)
        if server_args.mamba_radix_cache_strategy == "auto" and server_args.page_size != 1:
            overrides.declare_resolution(server_args, "dlpatch", mamba_radix_cache_strategy="extra_buffer")
        return original(server_args, hf_config)


@pack.wrap(
    "sglang.srt.model_executor.model_runner:ModelRunner.forward",
    reason="SGLang's own backends copy a state for the prefix cache inside their kernels.",
    remove_when=_BRINGS_BACKEND,
    **_SCOPE,
)
def snapshot_after_step(original: Callable[..., Any], self: ModelRunner, *args: Any, **kwargs: Any) -> Any:
    output = original(self, *args, **kwargs)
    if self.req_to_token_pool.holds_state_slots:
        cast("RecurrentBackend", self.attn_backend).finish_step()
    return output


@pack.wrap(
    "sglang.srt.managers.schedule_batch:ScheduleBatch.prepare_for_decode",
    reason="It pins the mask of the states that are due for a snapshot, without asking the platform.",
    remove_when="SGLang pins memory only where the platform has some.",
    **_SCOPE,
)
def unpinned_mask(original: Callable[..., Any], self: ScheduleBatch, *args: Any, **kwargs: Any) -> Any:
    import torch

    if not self.req_to_token_pool.holds_state_slots or active.context().capabilities.pinned_memory:
        return original(self, *args, **kwargs)
    with overridden(torch.Tensor, "pin_memory", lambda tensor: tensor):
        return original(self, *args, **kwargs)


@pack.replace(
    _SPLIT,
    versions=compat.RECURRENT_RELEASES,
    feature=models_calling(_SPLIT),
    requires=WITHOUT_TRITON,
    reason=_TRITON,
    remove_when=_HAS_TORCH,
)
def split_by_key_head(
    mixed_qkvz: Tensor, mixed_ba: Tensor, num_heads_qk: int, num_heads_v: int, head_qk: int, head_v: int
) -> tuple[Tensor, ...]:
    """Returns query, key and value side by side, then z, b and a. Each key head has its own of all six."""
    import torch

    tokens, values = len(mixed_qkvz), num_heads_v // num_heads_qk * head_v
    *parts, z = mixed_qkvz.view(tokens, num_heads_qk, -1).split_with_sizes([head_qk] * 2 + [values] * 2, -1)
    b, a = mixed_ba.view(tokens, num_heads_qk, 2, -1).movedim(2, 0).reshape(2, tokens, -1)
    return torch.cat([part.flatten(1) for part in parts], -1), z.reshape(tokens, -1, head_v), b, a


@pack.replace(
    f"{_SPLIT}_contiguous",
    versions=compat.RECURRENT_RELEASES,
    feature=models_calling(f"{_SPLIT}_contiguous"),
    reason="It launches a Triton kernel, for copies that the ops do not need.",
    remove_when="SGLang takes views on an out-of-tree platform.",
)
def split_projections(
    mixed_qkvz: Tensor, mixed_ba: Tensor, num_heads_qk: int, num_heads_v: int, head_qk: int, head_v: int
) -> tuple[Tensor, ...]:
    values = num_heads_v * head_v
    mixed, z = mixed_qkvz.split_with_sizes([2 * num_heads_qk * head_qk + values, values], -1)
    return mixed, z.unflatten(-1, (num_heads_v, head_v)), *mixed_ba.chunk(2, -1)


@pack.replace(
    _GATE,
    versions=compat.RECURRENT_RELEASES,
    feature=models_calling(_GATE),
    requires=WITHOUT_TRITON,
    reason=_TRITON,
    remove_when=_HAS_TORCH,
)
def gate_attention(
    attn_output: Tensor, gate: Tensor, inplace: bool = False, quant: bool = False, round_sigmoid: bool = False
) -> Tensor:
    from dlpatch.engines.shared.layers.arguments import refuse_unknown

    refuse_unknown("fused_sigmoid_mul", {"quant": quant or None})
    share = gate.sigmoid().reshape(attn_output.shape)
    return attn_output.mul_(share) if inplace else attn_output * share


@pack.replace(
    "sglang.srt.models.nemotron_h:NemotronHForCausalLM._mamba2_serving_conv_caches",
    versions=compat.RECURRENT_RELEASES,
    feature=models_of("nemotron_h"),
    independent="It only lists the states for which SGLang compiles its Triton kernels.",
    reason="It asks the backend for states in SGLang's own layout.",
    remove_when=_BRINGS_BACKEND,
)
def nothing_to_precompile(self: Any, attn_backend: Any) -> list[Any]:
    return []


@pack.wrap(
    "sglang.srt.models.nemotron_h:NemotronHMoE._forward_core_normal",
    versions=compat.RECURRENT_RELEASES,
    feature=models_of("nemotron_h"),
    reason="Its router asks for a product with a wider result, which torch has only on CUDA.",
    remove_when="torch has `mm` with `out_dtype` on every device.",
)
def wide_router_product(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    import torch

    mm = torch.mm

    def wide_mm(a: Tensor, b: Tensor, out_dtype: torch.dtype | None = None, **more: Any) -> Tensor:
        return mm(a.to(out_dtype), b.to(out_dtype)) if out_dtype else mm(a, b, **more)

    with overridden(torch, "mm", wide_mm):
        return original(*args, **kwargs)


_ZAYA: dict[str, Any] = {
    "versions": compat.RECURRENT_RELEASES,
    "feature": models_of("zaya"),
    "reason": "It reads the states itself, takes no snapshot, and does not clear the slots of padding.",
    "remove_when": _BRINGS_BACKEND,
}


@pack.replace("sglang.srt.models.zaya:cca_extend", **_ZAYA)
def zaya_prefill(qk: Tensor, hidden_states: Tensor, conv_qk: Any, *states: Any, **more: Any) -> Any:
    return conv_qk.dlpatch_mix(qk, hidden_states)


@pack.replace("sglang.srt.models.zaya:cca_decode", **_ZAYA)
def zaya_decode(qk: Tensor, hidden_states: Tensor, conv_qk: Any, *states: Any, **more: Any) -> Any:
    return conv_qk.dlpatch_mix(qk, hidden_states)
