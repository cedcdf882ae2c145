"""ModelSlim's two kinds of int8 cache, as a format to write and as arithmetic for transformers' model."""

import re
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace

import numpy as np

from tests.engines.harness.models import architectures
from tests.engines.harness.models.quantised.modelslim import W8A16, ModelSlim
from tests.engines.harness.models.quantised.recipe import Recipe
from tests.engines.harness.models.storage_types import cast

_TENSOR = re.compile(r"(.*)\.(?:([kv])_proj\.kv_cache_|fa_([qkv])\.)(scale|offset)")


@dataclass(frozen=True)
class Int8Cache(ModelSlim):
    """The scales are made up. They clamp many values, so that a misplaced one changes the answer."""

    #: Whether the scales are by head (`fa_quant_type`), and not by channel (`kv_cache_type`).
    by_head: bool = False
    #: The layers that keep a 16-bit cache.
    without: tuple = ()

    def finish(self, draft):
        tensors, kinds, draw = {}, {}, np.random.default_rng(0)
        layers = sorted({name.partition(".self_attn.")[0] for name in draft.weights if ".self_attn." in name})
        for name in (f"{layer}.self_attn" for index, layer in enumerate(layers) if index not in self.without):
            tensors |= (_by_head if self.by_head else _by_channel)(name, draft, draw)
            kinds |= {f"{name}.quant_type": "INT8"} if self.by_head else {}
        draft.weights |= tensors
        config, weights, files, *rest = super().finish(draft)
        kinds |= dict.fromkeys(tensors, "FAQuant" if self.by_head else "C8")
        kinds |= (
            {"fa_quant_type": "FAKQuant"} if self.by_head else {"kv_cache_type": "C8", "kv_quant_type": "C8"}
        )
        kinds |= {} if any(draft.schemes.values()) else {"model_quant_type": "FLOAT"}
        files[next(name for name in files if "description" in name)] |= kinds
        return config, weights, files, *rest


def _by_channel(name, draft, draw):
    config, tensors = draft.config, {}
    size = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    for part in "kv":
        scales = np.exp2(draw.uniform(-2.5, 2, config["num_key_value_heads"] * size)) / 127
        offsets = draw.integers(-60, 60, len(scales))
        for last, values in ("scale", scales), ("offset", offsets):
            tensors[f"{name}.{part}_proj.kv_cache_{last}"] = cast(values, "float32")
    return tensors


def _by_head(name, draft, draw):
    config, tensors = draft.config, {}
    kv_heads = 1 if "kv_lora_rank" in config else config["num_key_value_heads"]
    for part, heads in ("q", config["num_attention_heads"]), ("k", kv_heads), ("v", kv_heads):
        scales = np.roll(np.geomspace(0.7, 4, heads), part == "v") * draw.uniform(0.8, 1.2) / 127
        tensors[f"{name}.fa_{part}.scale"] = scales.astype(np.float32)[:, None]
        tensors[f"{name}.fa_{part}.offset"] = np.zeros((heads, 1), np.int8)
    return tensors


def take_scales(tensors):
    """Removes the cache's tensors. Returns them by attention layer, and there by names such as `k scale`."""
    layers = {}
    for match in filter(None, map(_TENSOR.fullmatch, list(tensors))):
        layers.setdefault(match[1], {})[f"{match[2] or match[3]} {match[4]}"] = tensors.pop(match[0])
    return layers


def round_caches(modules, layers):
    """Makes those attention layers see their keys and values, or their latent, as the cache holds them."""
    for name, scales in layers.items():
        if latent := modules.get(f"{name}.kv_a_layernorm"):
            latent.register_forward_hook(
                lambda _, __, x, scales=scales: _stored(x[:, None], scales, "k")[:, 0]
            )
        else:
            modules[name].register_forward_pre_hook(partial(_with_cache, scales), with_kwargs=True)
    # `sparse.with_rounded_caches` has put this into the config.
    rounded = getattr(modules[""].config, "rounded_caches", {})
    for name, module in modules.items():
        if name.endswith(".kv_a_layernorm") and rounded.get("latent"):
            module.register_forward_hook(lambda _, __, x: _by_row(x.unflatten(-1, (-1, 128))).flatten(-2))
        elif name in rounded.get("indexers", ()):
            module.forward = partial(_rounding_indexer, module.config, module.forward)


def _by_row(x, scale_dtype=None):
    step = x.double().abs().amax(-1, keepdim=True) / 127
    return ((x / step).nan_to_num().round() * step.to(scale_dtype or step.dtype)).to(x.dtype)


def _rounding_indexer(config, forward, *args, **kwargs):
    """Turns and rounds the operands of the indexer's first product, which are its queries and its keys."""
    import torch

    size, rope = config.index_head_dim, config.qk_rope_head_dim
    channels = list(range(size))
    if config.model_type == "glm_moe_dsa":
        # transformers moves the two channels of each rotated pair apart, and the engines do not.
        channels[:rope] = [channel // 2 + channel % 2 * rope // 2 for channel in range(rope)]
    turn = torch.tensor([[(-1) ** (i & j).bit_count() for j in range(size)] for i in range(size)]) / size**0.5
    seen = []

    class Rounding(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function is torch.matmul and not seen:
                query, keys = args[0][..., channels] @ turn, args[1].mT[..., channels] @ turn
                args = _by_row(query), _by_row(keys, torch.float16).mT
                seen.append(True)
            return function(*args, **kwargs or {})

    with Rounding():
        result = forward(*args, **kwargs)
    assert seen, "transformers' indexer no longer scores with torch.matmul"
    return result


def _with_cache(scales, module, args, kwargs):
    def update(keys, values, *_, **__):
        return _stored(keys, scales, "k"), _stored(values, scales, "v")

    (name,) = kwargs.keys() & {"cache", "past_key_values", "past_key_value"}
    return args, kwargs | {name: SimpleNamespace(update=update)}


def _stored(x, scales, part):
    """x is [batch, heads, tokens, size]."""
    scale, offset = (
        scales[f"{part} {last}"].double().view(x.shape[1], 1, -1) for last in ("scale", "offset")
    )
    return (((x / scale + offset).round().clamp(-128, 127) - offset) * scale).to(x.dtype)


def _one_key_head():
    config = architectures.base_config("Qwen3ForCausalLM", "qwen3", head_dim=128, num_key_value_heads=1)
    return architectures.dense(config, head_norms=True)


# No layer rounds its inputs, which would hide the cache's errors.
_PLAN = {".*": None}
INT8_CACHES = {
    "by_channel": Recipe(Int8Cache(), architectures.qwen3, _PLAN),
    "by_channel_in_one_layer": Recipe(Int8Cache(without=(0,)), architectures.qwen2, _PLAN),
    "by_channel_in_a_window": Recipe(Int8Cache(), architectures.mistral, {".*": W8A16}),
    "by_channel_of_one_head": Recipe(Int8Cache(), _one_key_head, _PLAN),
    "by_head": Recipe(Int8Cache(by_head=True), architectures.qwen3, _PLAN),
    "latent": Recipe(Int8Cache(by_head=True), architectures.deepseek_v3, _PLAN),
    "latent_in_one_layer": Recipe(Int8Cache(by_head=True, without=(0,)), architectures.deepseek_v3, _PLAN),
    "latent_with_mtp": Recipe(Int8Cache(by_head=True), architectures.deepseek_mtp, _PLAN),
}
