"""patches/memory.py, and the patches that keep the ranks on loopback and refuse GGUF."""

_LOOKS_CHOSEN = "AssertionError: the default looks like the user's"
_LOWERS = "resources.the_context_is_lowered_to_the_cache"

SCENARIOS = {
    "mark_default_fields": ("resources.only_what_was_left_out_is_a_default", _LOOKS_CHOSEN),
    "mark_default_flags": ("resources.only_what_was_left_out_is_a_default", _LOOKS_CHOSEN),
    "mark_default_context": ("resources.the_models_context_is_a_default", _LOOKS_CHOSEN),
    "pass_context_to_executor": (_LOWERS, "no attribute 'dlpatch_engine_config'"),
    "size_cache": (_LOWERS, "AssertionError: the server accepts 2048 tokens"),
    "adopt_context": (_LOWERS, "AssertionError: the server accepts 2048 tokens"),
    "store_on_loopback": ("resources.a_store_stays_on_loopback", "AssertionError: the store listens"),
    "refuse_gguf_model": ("resources.gguf_is_refused", "AssertionError: the error hides the cause"),
}
# The shared suite shows the same in `make test`.
LONG = {_LOWERS}
