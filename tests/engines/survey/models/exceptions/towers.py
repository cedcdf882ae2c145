"""What the towers need beyond the rules of `shrinking`. The sizes fit the settings in `processors`."""

from tests.engines.survey.models.processors import ONE_TILE, TILINGS


def _interleaved(theta, sections, **parameters):
    axes = {"mrope_section": sections, "mrope_interleaved": True}
    return {"rope_parameters": {"rope_type": "default", "rope_theta": theta, **axes, **parameters}}


_QWEN3_5_AXES = _interleaved(1e7, [11, 11, 10], partial_rotary_factor=0.25)

PUBLISHED = {
    "gemma4": {"vision_soft_tokens_per_image": 70},
    "gemma4_text": {"use_bidirectional_attention": "vision"},
    "gemma4_unified_text": {"use_bidirectional_attention": "vision"},
    "gemma4_unified_vision": {"num_soft_tokens": 70},
    "gemma4_vision": {"standardize": True, "default_output_length": 70},
    "qwen3_5_moe_text": _QWEN3_5_AXES,
    "qwen3_5_text": _QWEN3_5_AXES,
    "qwen3_omni_moe_text": _interleaved(1e6, [24, 20, 20]) | {"head_dim": 128},
    "qwen3_omni_moe_vision_encoder": {"image_size": 768, "apply_vit_abs_pos_embed": True},
    "qwen3_vl_moe_text": _interleaved(5e6, [24, 20, 20]),
    "qwen3_vl_text": _interleaved(5e6, [24, 20, 20]),
}

_UNSCALED = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6}, "max_position_embeddings": 512}

_SMALL_IMAGES = {"vision_config": {"image_size": 112, "patch_size": 14}}

#: Changes to the parts of a config, by the type of the model that holds them. Qwen2 alone has a short YaRN.
PARTS = {
    "internvl": {"text_config": _UNSCALED},
    "llava": _SMALL_IMAGES,
    "llava_next": _SMALL_IMAGES,
    "idefics3": _SMALL_IMAGES,
    "cohere2_vision": _SMALL_IMAGES,
    "llava_onevision": _SMALL_IMAGES,
    "paligemma": _SMALL_IMAGES | {"text_config": {"num_image_tokens": 64}},
    "qwen2_audio": {"text_config": _UNSCALED},
}

# Two levels of a deep stack, and a layer that attends to what the second has added.
_DEEP_STACK, _THREE_LAYERS = {"deepstack_visual_indexes": [0, 1]}, {"num_hidden_layers": 3}

TINY = {
    "gemma3": {"mm_tokens_per_image": 49},
    # vLLM sizes the tower's last layer by this, which is three times the width in the published model.
    "glm_ocr_text": {"intermediate_size": 768},
    "internvl": {"image_seq_length": 16},
    "internvl_vision": {"image_size": [112, 112]},
    "kimi_k25": {"projection_hidden_size": 144},
    "llama4_vision_model": {"image_size": 112, "intermediate_size": 4 * 160},
    "llava": {"image_seq_length": 64},
    "llava_next": TILINGS,
    "llava_onevision": ONE_TILE,
    "pixtral": {"image_size": 280},
    "qwen3_vl_moe_text": _THREE_LAYERS,
    "qwen3_vl_moe_vision": _DEEP_STACK,
    "qwen3_vl_text": _THREE_LAYERS,
    "qwen3_vl_vision": _DEEP_STACK,
}

RENAMED = {
    "kimi_k25": {
        r"^vision_tower\.encoder\.patch_embed\.": "vision_tower.patch_embed.",
        r"^model\.mm_projector\.": "mm_projector.",
    }
}
