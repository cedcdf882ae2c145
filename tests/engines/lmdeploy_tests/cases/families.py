"""patches/families/."""

_WRONG = "are not transformers'"
_STATES = "families.states.each_layers_states_are_contiguous"
_DEEPSEEK = "families.attention.deepseek_attends_to_a_few_positions"
_GEMMA = "families.towers.gemma_sees_each_image_in_its_place"
_KIMI = "families.towers.kimi_sees_a_video"

SCENARIOS = {
    "shape_states": (_STATES, "state must be float32"),
    "gated_norm": (_STATES, "No module named 'fla'"),
    "batch_for_states": (_STATES, "cu_seqlens_q"),
    "hybrid_norm_weights": (_STATES, _WRONG),
    "drop_interrupted_state": ("families.states.a_preempted_sequence_takes_no_token_twice", _WRONG),
    "size_states": ("families.states.the_states_fit_the_memory", "the batch was not lowered"),
    "sparse_without_flash_mla": (_DEEPSEEK, "requires flash_mla"),
    "indexer_in_models_dtype": (_DEEPSEEK, "'IndexTopK' object has no attribute 'dtype'"),
    "glm_indexer_pairs": ("families.attention.glm_reuses_the_positions_of_an_earlier_layer", _WRONG),
    "clamp_experts": ("families.attention.gpt_oss_clamps_as_its_config_says", "experts with biases"),
    "harmony_only_for_its_vocabulary": (
        "families.attention.only_harmonys_vocabulary_is_decoded_by_it",
        "AssertionError: Harmony decodes",
    ),
    "prompts_by_own_processor": (_GEMMA, f"{_WRONG}|is not equal to input images"),
    "gemma3_image_attention": (_GEMMA, _WRONG),
    "glm4v_tower_without_bias": (
        "families.towers.glm_sees_two_images",
        r"has no values for .*attn\.proj\.bias",
    ),
    "glm4v_language_model": ("families.towers.glm_reads_text_without_its_tower", "in load_model_weights"),
    "llama4_whole_messages": ("families.towers.llama4_reads_every_text_of_a_message", "AssertionError"),
    "llava_processor": ("families.towers.llava_next_sees_images_of_two_shapes", "in build_preprocessor"),
    "kimi_config_names": (_KIMI, "placeholder token mismatch"),
    "kimi_clips": (_KIMI, "static images with t=1"),
    "eager_tower_norms": ("families.towers.the_norms_across_ranks_are_not_compiled", "the norm is compiled"),
    "refuse_other_encoders": ("models.another_vision_tower_is_refused", "AssertionError: it was not refused"),
}
LONG = ONLY_WHERE_PATCHED = {scenario for scenario, _ in SCENARIOS.values()}
