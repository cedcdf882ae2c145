"""patches/weights.py, and the refusal of other vision towers."""

SCENARIOS = {
    "refuse_other_encoders": ("models.another_vision_tower_is_refused", "AssertionError: it was not refused"),
    "check_weights": ("weights.a_missing_head_is_refused", "DID NOT RAISE"),
    "untie_own_head": ("weights.a_head_of_its_own_is_used", r"does not use .*: lm_head\.weight"),
    "keep_padding_embedding": (
        "weights.the_padding_token_has_its_embedding",
        r"(?s)in assert_best\n.*Assertion",
    ),
}
