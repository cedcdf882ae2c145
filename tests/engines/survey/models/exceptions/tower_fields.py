"""Fields of published towers that transformers' classes lack, and that SGLang needs."""

PUBLISHED = {
    "siglip_vision_model": {"vision_use_head": False},
    "qwen3_5_vision": {"deepstack_visual_indexes": []},
    "qwen3_5_moe_vision": {"deepstack_visual_indexes": []},
}
