"""What published towers have that transformers does not save, and that SGLang needs."""

PUBLISHED = {
    "siglip_vision_model": {"vision_use_head": False},
    "qwen3_5_vision": {"deepstack_visual_indexes": []},
    "qwen3_5_moe_vision": {"deepstack_visual_indexes": []},
}
RENAMED = {"qwen2_audio": {r"^language_model\.model\.model\.": "language_model.model."}}
