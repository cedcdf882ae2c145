"""Patches for the places where SGLang's own model code computes something else than transformers."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from dlpatch.engines.sglang.pack import models_of, pack

if TYPE_CHECKING:
    from sglang.srt.configs.longcat_flash import LongcatFlashConfig
    from sglang.srt.models.cohere2_vision import Cohere2VisionForConditionalGeneration
    from sglang.srt.models.exaone4 import Exaone4Attention
    from sglang.srt.models.gemma import GemmaDecoderLayer, GemmaForCausalLM
    from sglang.srt.models.gemma4_causal import Gemma4MoE
    from sglang.srt.models.llama import LlamaDecoderLayer
    from sglang.srt.models.llama4 import Llama4Attention, Llama4ForCausalLM
    from sglang.srt.models.longcat_flash import LongcatFlashMoE
    from sglang.srt.models.ministral3 import Ministral3Attention
    from sglang.srt.models.muse_glimmer import MuseGlimmerForCausalLM
    from sglang.srt.models.olmoe import OlmoeAttention, OlmoeForCausalLM
    from sglang.srt.models.phi import PhiMLP
    from sglang.srt.models.phimoe import PhiMoEConfig, PhiMoEForCausalLM
    from sglang.srt.models.qwen3_vl_moe import Qwen3VLMoeForConditionalGeneration
    from sglang.srt.models.stablelm import StablelmAttention, StablelmDecoderLayer
    from torch import Tensor

_MODELS = "sglang.srt.models"
_AGREES = "SGLang's model agrees with transformers'."

_Init = Callable[..., None]


@pack.replace(
    "sglang.srt.layers.radix_attention:padded_extend_real_tokens",
    independent="Only SGLang's own graphs pad a prefill.",
    versions=">=0.5.22",
    reason="It takes a query with a row for each head, such as HunYuan's, for a padded one, and cuts it.",
    remove_when="SGLang counts the tokens of a query, and not its rows.",
)
def no_padded_prefill(*args: Any, **kwargs: Any) -> None:
    return None


@pack.wrap(
    f"{_MODELS}.llama:LlamaDecoderLayer.__init__",
    feature=models_of("llama"),
    reason="It ignores `mlp_bias`.",
    remove_when=_AGREES,
)
def llama_mlp_bias(original: _Init, self: LlamaDecoderLayer, config: Any, *args: Any, **kwargs: Any) -> None:
    from dlpatch.engines.shared.weights.biases import add_biases

    original(self, config, *args, **kwargs)
    if getattr(config, "mlp_bias", False):
        everywhere: Any = SimpleNamespace(has_bias=lambda name: True)
        add_biases(self.mlp, everywhere)


@pack.wrap(
    f"{_MODELS}.llama4:Llama4Attention.__init__",
    feature=models_of("llama4"),
    reason="It drops the result of the rotary embedding, and off CUDA it normalises in bfloat16.",
    remove_when=_AGREES,
)
def llama4_rotary(original: _Init, self: Llama4Attention, *args: Any, **kwargs: Any) -> None:
    from dlpatch.engines.sglang.layers.missing import RotaryInPlace

    original(self, *args, **kwargs)
    if self.use_rope:
        self.rotary_emb, self.qk_norm = RotaryInPlace(self.rotary_emb, self.qk_norm), None


@pack.replace(
    f"{_MODELS}.llama4:Llama4ForCausalLM.load_weights",
    feature=models_of("llama4"),
    independent="The loader of the multimodal class does all the work.",
    reason="It is Llama's loader, which knows neither the experts nor the order of a head's pairs.",
    remove_when=_AGREES,
)
def llama4_weights(self: Llama4ForCausalLM, weights: Any) -> None:
    import torch
    from sglang.srt.models.mllama4 import Llama4ForConditionalGeneration

    # That class has the right loader. It needs no more of an instance than this.
    holder: Llama4ForConditionalGeneration = object.__new__(Llama4ForConditionalGeneration)
    torch.nn.Module.__init__(holder)
    holder.config, holder.language_model, holder.has_vision = self.config, self, False
    holder.load_weights(weights)


@pack.wrap(
    f"{_MODELS}.exaone4:Exaone4Attention.__init__",
    feature=models_of("exaone4"),
    reason="It takes `sliding_window_pattern` only as letters, and transformers writes a number.",
    remove_when=_AGREES,
)
def exaone4_pattern(original: _Init, self: Exaone4Attention, config: Any, *args: Any, **kwargs: Any) -> None:
    if isinstance(period := config.sliding_window_pattern, int) and period:
        config.sliding_window_pattern = "L" * (period - 1) + "G"
    original(self, config, *args, **kwargs)


@pack.wrap(
    f"{_MODELS}.gemma:GemmaDecoderLayer.__init__",
    feature=models_of("gemma"),
    reason="It takes the exact GELU, whatever `hidden_act` says.",
    remove_when=_AGREES,
)
def gemma_activation(
    original: _Init, self: GemmaDecoderLayer, config: Any, *args: Any, **kwargs: Any
) -> None:
    original(self, config, *args, **kwargs)
    if config.hidden_act in ("gelu_pytorch_tanh", "gelu_new"):
        self.mlp.act_fn.approximate = "tanh"


@pack.wrap(
    f"{_MODELS}.gemma4_causal:Gemma4MoE.__init__",
    feature=models_of("gemma4_causal"),
    reason="Its experts take the exact GELU, whatever `hidden_activation` says.",
    remove_when=_AGREES,
)
def gemma4_expert_activation(original: _Init, self: Gemma4MoE, *args: Any, **kwargs: Any) -> None:
    original(self, *args, **kwargs)
    if kwargs["config"].hidden_activation in ("gelu_pytorch_tanh", "gelu_new"):
        self.experts.moe_runner_config.activation = "gelu_tanh"


@pack.wrap(
    "sglang.srt.configs.longcat_flash:LongcatFlashConfig.__init__",
    feature=models_of("longcat_flash"),
    reason="It loses the `rope_parameters` that transformers writes.",
    remove_when=_AGREES,
)
def longcat_rotary(original: _Init, self: LongcatFlashConfig, *args: Any, **kwargs: Any) -> None:
    original(self, *args, **kwargs)
    given = kwargs.get("rope_parameters") or self.rope_parameters or {"rope_type": "default"}
    self.rope_parameters = {"rope_theta": self.rope_theta} | given


@pack.wrap(
    f"{_MODELS}.longcat_flash:LongcatFlashMoE.__init__",
    feature=models_of("longcat_flash"),
    reason="It leaves the identity experts out of `routed_scaling_factor`.",
    remove_when=_AGREES,
)
def longcat_scaling(original: _Init, self: LongcatFlashMoE, *args: Any, **kwargs: Any) -> None:
    original(self, *args, **kwargs)
    routing = self.topk.topk_config
    routing.routed_scaling_factor, self.routed_scaling_factor = self.routed_scaling_factor, 1.0
    routing.apply_routed_scaling_factor_on_output = True


@pack.wrap(
    f"{_MODELS}.ministral3:Ministral3Attention.__init__",
    feature=models_of("ministral3"),
    reason="It scales the queries of late positions from a fixed length, and not from the config's.",
    remove_when=_AGREES,
)
def ministral3_query_scale(
    original: _Init, self: Ministral3Attention, config: Any, *args: Any, **kwargs: Any
) -> None:
    original(self, config, *args, **kwargs)
    if length := config.rope_parameters.get("original_max_position_embeddings"):
        self.max_position_embeddings = length


@pack.wrap(
    f"{_MODELS}.olmoe:OlmoeForCausalLM.__init__",
    feature=models_of("olmoe"),
    reason="It ignores `clip_qkv`, `norm_topk_prob` and `rms_norm_eps`.",
    remove_when=_AGREES,
)
def olmoe_config(original: _Init, self: OlmoeForCausalLM, config: Any, *args: Any, **kwargs: Any) -> None:
    original(self, config, *args, **kwargs)
    for module in self.modules():
        if hasattr(module, "variance_epsilon"):
            module.variance_epsilon = config.rms_norm_eps
    limit = config.clip_qkv
    for layer in self.model.layers:
        layer.mlp.topk.topk_config.renormalize = config.norm_topk_prob
        if limit is not None:
            attention: OlmoeAttention = layer.self_attn
            for norm in (attention.q_norm, attention.k_norm):
                norm.register_forward_hook(lambda _, inputs, output: output.clamp(-limit, limit))
            attention.attn.register_forward_pre_hook(
                lambda _, inputs: (*inputs[:2], inputs[2].clamp(-limit, limit), *inputs[3:])
            )


@pack.wrap(
    f"{_MODELS}.phi:PhiMLP.__init__",
    feature=models_of("phi"),
    reason="It ignores `intermediate_size`.",
    remove_when=_AGREES,
)
def phi_mlp_size(original: _Init, self: PhiMLP, config: Any, *args: Any, **kwargs: Any) -> None:
    config.n_inner = getattr(config, "n_inner", None) or config.intermediate_size
    original(self, config, *args, **kwargs)


@pack.wrap(
    f"{_MODELS}.phimoe:PhiMoEForCausalLM.__init__",
    feature=models_of("phimoe"),
    reason="It ignores `lm_head_bias`.",
    remove_when=_AGREES,
)
def phimoe_head_bias(
    original: _Init, self: PhiMoEForCausalLM, config: PhiMoEConfig, *args: Any, **kwargs: Any
) -> None:
    original(self, config, *args, **kwargs)
    if not config.lm_head_bias:
        self.lm_head.bias = None


@pack.wrap(
    f"{_MODELS}.stablelm:StablelmDecoderLayer.__init__",
    feature=models_of("stablelm"),
    reason="It ignores `use_parallel_residual` and `qk_layernorm`, which StableLM 2 12B has.",
    remove_when=_AGREES,
)
def stablelm_config(
    original: _Init, self: StablelmDecoderLayer, config: Any, *args: Any, **kwargs: Any
) -> None:
    original(self, config, *args, **kwargs)
    if getattr(config, "use_parallel_residual", False):
        del self.post_attention_layernorm
        self.forward = partial(_attention_beside_mlp, self)
    if getattr(config, "qk_layernorm", False):
        _add_head_norms(self.self_attn, config.layer_norm_eps)


def _attention_beside_mlp(
    layer: StablelmDecoderLayer, positions: Tensor, hidden_states: Tensor, forward_batch: Any
) -> tuple[Tensor, Tensor]:
    normed = layer.input_layernorm(hidden_states)
    return hidden_states + layer.self_attn(positions, normed, forward_batch) + layer.mlp(
        normed
    ), hidden_states


def _add_head_norms(attention: StablelmAttention, eps: float) -> None:
    import torch
    from sglang.srt.runtime_context import get_parallel

    from dlpatch.engines.sglang.layers.missing import LayerNormByHead

    def norm(heads: int, held: int) -> LayerNormByHead:
        first = get_parallel().tp_rank * heads // get_parallel().tp_size
        return LayerNormByHead(attention.head_dim, eps, heads, range(first, first + held))

    def normalise(_: Any, inputs: Any, output: Any) -> tuple[Tensor, Any]:
        query, key, value = output[0].split([attention.q_size, attention.kv_size, attention.kv_size], -1)
        return torch.cat([attention.q_layernorm(query), attention.k_layernorm(key), value], -1), output[1]

    attention.q_layernorm = norm(attention.total_num_heads, attention.num_heads)
    attention.k_layernorm = norm(attention.total_num_key_value_heads, attention.num_key_value_heads)
    attention.qkv_proj.register_forward_hook(normalise)


_ROUNDS_NORMS = "It adds 1 to the weights of the norms in the checkpoint's dtype, which rounds them."


@pack.wrap(
    f"{_MODELS}.gemma:GemmaForCausalLM.load_weights",
    feature=models_of("gemma"),
    reason=_ROUNDS_NORMS,
    remove_when=_AGREES,
)
@pack.wrap(
    f"{_MODELS}.muse_glimmer:MuseGlimmerForCausalLM.load_weights",
    feature=models_of("muse_glimmer"),
    reason=_ROUNDS_NORMS,
    remove_when=_AGREES,
)
def exact_norm_weights(
    original: Callable[..., Any], self: MuseGlimmerForCausalLM | GemmaForCausalLM, weights: Any
) -> Any:
    from dlpatch.engines.shared.weights.layouts import with_wide_norms

    return original(self, with_wide_norms(weights))


@pack.wrap(
    f"{_MODELS}.exaone4:Exaone4Attention.__init__",
    feature=models_of("exaone4"),
    reason="The norms of its queries and keys ignore `rms_norm_eps`.",
    remove_when=_AGREES,
)
def exaone4_norms(original: _Init, self: Exaone4Attention, config: Any, *args: Any, **kwargs: Any) -> None:
    original(self, config, *args, **kwargs | {"rms_norm_eps": config.rms_norm_eps})


@pack.wrap(
    f"{_MODELS}.cohere2_vision:Cohere2VisionForConditionalGeneration.__init__",
    feature=models_of("cohere2_vision"),
    reason="It takes every language model for a mixture of experts.",
    remove_when=_AGREES,
)
def cohere2_dense_decoder(
    original: _Init, self: Cohere2VisionForConditionalGeneration, config: Any, *args: Any, **kwargs: Any
) -> None:
    from sglang.srt.models import cohere2_vision

    from dlpatch.engines.sglang.layers.towers.cohere import DecoderOfEmbeddings
    from dlpatch.engines.shared.overrides import overridden

    if config.text_config.model_type != "cohere2":
        original(self, config, *args, **kwargs)
        return
    with overridden(cohere2_vision, "Cohere2MoeForCausalLM", DecoderOfEmbeddings):
        original(self, config, *args, **kwargs)


@pack.wrap(
    f"{_MODELS}.qwen3_vl_moe:Qwen3VLMoeForConditionalGeneration.load_weights",
    feature=models_of("qwen3_vl_moe"),
    reason="transformers 5 saves the experts of this model transposed.",
    remove_when="SGLang reads both layouts.",
)
def qwen3_vl_expert_layout(
    original: Callable[..., Any], self: Qwen3VLMoeForConditionalGeneration, weights: Any
) -> Any:
    from dlpatch.engines.shared.weights.layouts import with_inputs_first

    size = self.config.get_text_config().hidden_size
    return original(self, ((name, with_inputs_first(name, value, size)) for name, value in weights))
