"""The patches by which no request ends the engine or changes another."""

NEIGHBOURS = "requests.neighbours.options_ignore_their_neighbours"
GRAMMAR = "requests.neighbours.a_grammar_keeps_its_place"
STOPS = "requests.neighbours.an_answer_ends_at_any_stop_string"
IMPOSSIBLE = "requests.failures.impossible_requests_fail_alone"
OVERFLOW = "requests.failures.an_overflow_fails_alone"
CALLS = "requests.failures.refused_calls_leave_the_engine_serving"
PERPLEXITY = "requests.scoring.a_perplexity_takes_little_memory"
PROMPT_LOGPROBS = "requests.scoring.prompts_are_scored_beside_other_requests"
NO_TOKENS = "requests.scoring.a_request_for_no_tokens_leaves_the_batch_whole"
DYNAMIC = "requests.rotary.dynamic_scaling_follows_each_sequence"
LONG_ROPE = "requests.rotary.long_rope_follows_each_sequence"
TWINS = "requests.preemption.a_twin_that_is_ahead_adds_no_blocks"
RECOMPUTED = "requests.preemption.the_only_request_is_computed_again_in_chunks"
NOT_TRANSFORMERS = "AssertionError: the answers to the prompts of .* are not transformers'"

SCENARIOS = {
    # fixes/cancellation.py
    "keep_cancellation": (STOPS, "AssertionError: the engine did not answer"),
    # fixes/failures.py
    "find_failed_rows": (OVERFLOW, "AssertionError: no error with 'bfloat16'"),
    "stop_failed_rows": (OVERFLOW, "AssertionError: no error with 'bfloat16'"),
    "report_failures": (OVERFLOW, "AssertionError: no error with 'bfloat16'"),
    "explain_failures": (OVERFLOW, "AssertionError: no error with 'bfloat16'.*internal server error"),
    "raise_scoring_failures": (OVERFLOW, "failed to compute ce_loss|'NoneType' object is not subscriptable"),
    # fixes/grammars.py
    "send_answers_to_grammars": (GRAMMAR, "AssertionError: the grammar ran ahead"),
    "rewind_grammars": (GRAMMAR, "AssertionError: the grammar ran ahead"),
    "end_complete_grammars": (GRAMMAR, "AssertionError: the grammar could not end"),
    # fixes/history.py
    "mark_padding": (NEIGHBOURS, "AssertionError: the padding counts as a token"),
    "penalise_own_tokens": (NEIGHBOURS, "index -1 is out of bounds"),
    "process_own_tokens": (NEIGHBOURS, "AssertionError: the padding counts as a token"),
    "count_min_tokens_once": (NEIGHBOURS, "AssertionError: min_new_tokens is not exact"),
    "count_own_ngrams": (NEIGHBOURS, "AssertionError: the n-grams were miscounted"),
    # fixes/requests.py
    "check_request_tokens": (IMPOSSIBLE, "AssertionError: no error with 'one sample'"),
    "check_engine_tokens": (IMPOSSIBLE, "IndexError: index out of range"),
    "check_words": (IMPOSSIBLE, "AssertionError: no error with 'is not one token'"),
    # fixes/rotary.py
    "dynamic_rotary_by_sequence": (DYNAMIC, NOT_TRANSFORMERS),
    "long_rotary_by_sequence": (LONG_ROPE, NOT_TRANSFORMERS),
    "note_rotary_scaling": (DYNAMIC, NOT_TRANSFORMERS),
    "send_rotary_lengths": (DYNAMIC, NOT_TRANSFORMERS),
    "receive_rotary_lengths": (DYNAMIC, NOT_TRANSFORMERS),
    "share_only_unscaled_blocks": (DYNAMIC, NOT_TRANSFORMERS),
    "recompute_with_long_angles": (LONG_ROPE, r"AssertionError: the answers to the prompts of \[58, 64\]"),
    # fixes/sampling.py
    "ban_without_padding": (NEIGHBOURS, "AssertionError: the ban was lifted|index -1 is out of bounds"),
    "sample_in_float32": (OVERFLOW, "AssertionError: a low temperature overflows"),
    "least_temperature": (OVERFLOW, "AssertionError: a low temperature overflows"),
    # fixes/scheduling.py
    "resume_on_own_blocks": (TWINS, "AssertionError: the twin's block was added"),
    "forget_preempted_sequences": (RECOMPUTED, "AssertionError: the preemption changed the answer"),
    "keep_batches_aligned": (NO_TOKENS, "AssertionError: a request continued another's sequence"),
    "score_prompts_apart": (PROMPT_LOGPROBS, "AssertionError: a neighbour has changed"),
    # fixes/stops.py
    "stop_at_exact_tokens": (STOPS, "AssertionError: '.*' gave"),
    "find_stop_strings": (STOPS, "AssertionError: '.*' gave"),
    "end_at_stop_strings": (STOPS, "AssertionError: '.*' gave"),
    # patches/scoring.py
    "perplexity_in_slices": (PERPLEXITY, r"AssertionError: \d+ rows of logits at once"),
    "prompt_logprobs_in_slices": (PROMPT_LOGPROBS, r"AssertionError: \d+ rows of logits at once"),
    # patches/server.py
    "refuse_sleep": (CALLS, "DID NOT RAISE"),
    "refuse_links_without_role": (CALLS, "DID NOT RAISE"),
    "refuse_weight_updates": (CALLS, "NotImplementedError|AttributeError"),
}
ONLY_WHERE_PATCHED = {PERPLEXITY, PROMPT_LOGPROBS, NO_TOKENS, RECOMPUTED}
