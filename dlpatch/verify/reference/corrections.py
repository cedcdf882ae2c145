"""Mends the places where transformers differs from the code that a model was published with.

The architecture survey runs this file by its path, so it imports nothing of dlpatch.
"""

from __future__ import annotations

import math
import sys
from typing import Any

__all__ = ["correct"]


def correct(model: Any) -> None:
    if model.config.model_type == "deepseek_v2":
        _correct_deepseek_v2(model)
    elif model.config.model_type == "cohere2_vision":
        # transformers scales the logits of this language model only when it has no vision tower.
        scale = model.config.text_config.logit_scale
        model.lm_head.register_forward_hook(lambda head, inputs, logits: logits * scale)
    elif model.config.model_type == "hy_v4":
        _rotate_neighbours(sys.modules[type(model).__module__])
    elif model.config.model_type == "mamba2":
        _normalise_by_group(model)
    elif model.config.model_type == "nemotron_h":
        # Some releases take the least time step of the initialisation for a bound.
        for mixer in (module for module in model.modules() if "time_step_limit" in vars(module)):
            mixer.time_step_limit = tuple(model.config.time_step_limit)
    elif model.config.model_type == "phimoe":
        # transformers chooses LongRoPE's factors by the length, and then computes the short ones again.
        rotary = model.model.rotary_emb
        rotary.rope_init_fn = lambda *args, **kwargs: (rotary.inv_freq, rotary.attention_scaling)


def _rotate_neighbours(module: Any) -> None:
    """Some releases rotate the two halves of a head against each other, and the model rotates neighbours."""
    names = vars(module)
    if "apply_rotary_pos_emb_interleave" not in names:
        from transformers.models.deepseek_v3.modeling_deepseek_v3 import apply_rotary_pos_emb_interleave

        names["apply_rotary_pos_emb"] = apply_rotary_pos_emb_interleave


def _normalise_by_group(model: Any) -> None:
    """Some releases normalise a mixer's whole output at once, and the model normalises each group."""
    from transformers.models.zamba2.modeling_zamba2 import Zamba2RMSNormGated

    for mixer in (layer.mixer for layer in model.backbone.layers):
        if "group_size" not in vars(mixer.norm):
            weight, eps = mixer.norm.weight, mixer.norm.variance_epsilon
            mixer.norm = Zamba2RMSNormGated(len(weight), len(weight) // model.config.n_groups, eps)
            mixer.norm.weight = weight


def _correct_deepseek_v2(model: Any) -> None:
    """Some releases leave YaRN out of the attention scale, and read an attribute that they never set."""
    config = model.config
    yarn = getattr(config, "rope_scaling", None) or {}
    stretch = 1 + 0.1 * (yarn.get("mscale_all_dim") or 0) * math.log(yarn.get("factor") or 1)
    for layer in model.model.layers:
        attention = layer.self_attn
        if math.isclose(getattr(attention, "scaling", 0), getattr(attention, "qk_head_dim", 1) ** -0.5):
            attention.scaling *= stretch**2
        if not hasattr(layer.mlp, "num_experts"):
            layer.mlp.num_experts = config.n_routed_experts
