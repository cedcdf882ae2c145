"""patches/decoding/."""

_EAGLE = "decoding.speculation.eagle_drafts_with_the_models_embedding"
_DFLASH = "decoding.speculation.dflash_drafts_beside_a_grammar"
_OPTIONS = "decoding.speculation.every_option_gives_the_tokens_that_it_gives_without_drafts"
_FAILS = "decoding.speculation.a_request_fails_among_its_drafts_and_the_others_go_on"
_LENGTHS = "decoding.speculation.a_decode_step_reads_no_lengths_from_the_device"
_CHANGE = "AssertionError: drafts change the answers for "

SCENARIOS = {
    "redirect_drafters_cuda": (_EAGLE, "(?s)in draft_model_forward.*(CUDA|NVIDIA)"),
    "fit_drafter": (
        "decoding.speculation.pairs_that_cannot_run_are_refused",
        "in make_dummy|make_dummy\\(\\)",
    ),
    "complete_drafter": (_EAGLE, "no drafts were accepted"),
    "sparse_drafter_loads": ("decoding.speculation.a_sparse_drafter_loads", "_load_buffers"),
    "dflash_on_any_device": (_DFLASH, "DFlash V1 requires CUDA"),
    "dflash_context": (_DFLASH, "in precompute_and_store_context_kv"),
    "count_drafts": (_LENGTHS, "the lengths were read from the device|has counted"),
    "draft_without_waiting": (_LENGTHS, "has not verified its drafts"),
    "accept_what_is_sampled": (_OPTIONS, _CHANGE + ".*top_k"),
    "mark_padding_with_drafts": (_OPTIONS, _CHANGE + "padding"),
    "add_accepted_tokens": (_OPTIONS, "in penalise_newest_token"),
    "add_drafts": (_OPTIONS, _CHANGE + ".*min_tokens"),
    "sample_every_place": (_FAILS, "DID NOT RAISE|in stop_failed_rows"),
    "stop_at_failed_places": (_FAILS, "DID NOT RAISE"),
    "keep_failure_among_drafts": (_FAILS, "DID NOT RAISE"),
    "wait_for_each_broadcast": ("decoding.speculation.a_rank_waits_for_each_broadcast", "was not waited for"),
}
ONLY_WHERE_PATCHED = {scenario for scenario, _ in SCENARIOS.values()}
LONG = ONLY_WHERE_PATCHED - {_EAGLE}
