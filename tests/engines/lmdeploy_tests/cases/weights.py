"""patches/weights.py, and the choices of `--model-format`."""

SCENARIOS = {
    "check_weights": ("weights.a_missing_head_is_refused", "DID NOT RAISE"),
    "checkpoint_format": ("quantised.the_option_only_names_the_format", "DID NOT RAISE"),
    "build_float_model": ("quantised.answers_and_stays_packed", "needs lmdeploy's LinearW4A16"),
    "hold_places": ("quantised.answers_and_stays_packed", "AssertionError: the weights were widened"),
    "find_quantised_files": ("quantised.old_file_names_load", "Unknown weight type"),
    "offer_formats": ("quantised.the_command_line_takes_every_format", "AssertionError: a format cannot be"),
    "untie_own_head": ("weights.a_head_of_its_own_is_used", r"does not use .*: lm_head\.weight"),
    "keep_padding_embedding": (
        "weights.the_padding_token_has_its_embedding",
        "are not transformers'",
    ),
}
