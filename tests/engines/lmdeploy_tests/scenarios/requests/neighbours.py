"""Sampling options give the same tokens whatever shares the batch."""

from tests.engines.harness import text
from tests.engines.harness.models import checkpoint
from tests.engines.harness.models.tokenizer import ANSWER_IDS, SPECIAL_IDS
from tests.engines.harness.text import random_prompt
from tests.engines.lmdeploy_tests.scenarios.engine import PROMPT, started
from tests.engines.lmdeploy_tests.scenarios.requests.sending import (
    ask,
    beside,
    has_field,
    regex,
    request,
    scripted,
)

BOS, END = SPECIAL_IDS["<|endoftext|>"], SPECIAL_IDS["<|im_end|>"]
A, B, C = [token for token in ANSWER_IDS if token not in PROMPT][:3]
SENTENCE = '{"answer": true}'
ONLY_THE_SENTENCE = regex(r'\{"answer": true\}')


def options_ignore_their_neighbours():
    with started(checkpoint("qwen2")) as pipeline:
        _padding_is_no_token(pipeline)
        _a_ban_holds(pipeline)
        _min_tokens_is_exact(pipeline)
        if has_field("repetition_ngram_size"):
            _ngrams_are_counted_alone(pipeline)


def _padding_is_no_token(pipeline):
    script = scripted({A: 9}, {A: 9}, {BOS: 8, B: 6})
    late_bos = request(max_new_tokens=3, repetition_penalty=2.0, logits_processors=script)
    assert beside(pipeline, late_bos) == {(A, A, BOS)}, "the padding counts as a token"


def _a_ban_holds(pipeline):
    banning = request(max_new_tokens=3, bad_token_ids=[0], logits_processors=scripted({0: 9, A: 8}))
    assert beside(pipeline, banning, bad_token_ids=[1, 2, 3]) == {(A, A, A)}, "the ban was lifted"


def _min_tokens_is_exact(pipeline):
    ending = request(min_new_tokens=3, logits_processors=scripted({END: 9, A: 8}))
    assert beside(pipeline, ending, ignore_eos=True) == {(A, A, A)}, "min_new_tokens is not exact"


def _ngrams_are_counted_alone(pipeline):
    never = {"repetition_ngram_size": 2**40, "repetition_ngram_threshold": 2**40}
    penalised = request(
        max_new_tokens=4, repetition_penalty=2.0, logits_processors=scripted({A: 8, B: 6, C: 5})
    )
    assert beside(pipeline, penalised, **never) == {(A, B, C, A)}, "the newest token was not counted"
    script = scripted(*[{A: 9}, {B: 9}] * 5)
    repeating = request(logits_processors=script, repetition_ngram_size=2, repetition_ngram_threshold=3)
    for neighbour in (never, {"ignore_eos": True}):
        assert beside(pipeline, repeating, **neighbour) == {(A, B) * 3}, "the n-grams were miscounted"


def a_grammar_keeps_its_place():
    with started(checkpoint("qwen2"), chunk_tokens=32) as pipeline:
        for length in (5, 100):
            answer = ask(
                pipeline,
                random_prompt(length, "grammar"),
                max_new_tokens=40,
                response_format=ONLY_THE_SENTENCE,
            )
            assert (answer.text, answer.finish_reason) == (SENTENCE, "stop"), (
                f"the grammar ran ahead: {answer}"
            )
        answer = ask(pipeline, max_new_tokens=40, min_new_tokens=30, response_format=ONLY_THE_SENTENCE)
        assert (answer.text, answer.finish_reason) == (SENTENCE, "stop"), (
            f"the grammar could not end: {answer}"
        )
        # While the grammar can go on, the end is still held back.
        script = scripted({END: 9, ord("x"): 8})
        assert (
            ask(pipeline, min_new_tokens=5, response_format=regex("x+"), logits_processors=script).text
            == "x" * 5
        )


def an_answer_ends_at_any_stop_string():
    model = checkpoint("qwen2")
    with started(model) as pipeline:
        plain = ask(pipeline, max_new_tokens=12)
        # Each token is a space and two letters.
        for start, end in ((9, 12), (10, 12), (8, 14), (31, 36)):
            word = plain.text[start:end]
            place = plain.text.index(word)
            for ignore_eos in (False, True):
                answer = ask(
                    pipeline, max_new_tokens=12, stop_words=[word], ignore_eos=ignore_eos, logprobs=1
                )
                assert (answer.text, answer.finish_reason) == (plain.text[:place], "stop"), (
                    f"{word!r} gave {answer}"
                )
                assert len(answer.logprobs) == len(answer.tokens) <= -(-(place + len(word)) // 3)
            answer = ask(pipeline, max_new_tokens=200, stop_words=[word], include_stop_str_in_output=True)
            assert answer.text == plain.text[: place + len(word)], f"{word!r} gave {answer}"
        assert ask(pipeline, max_new_tokens=12, stop_words=[plain.text[-4:] + "!"]) == plain
        special = ask(
            pipeline,
            stop_words=["<|im_start|>"],
            logits_processors=scripted({A: 9}, {SPECIAL_IDS["<|im_start|>"]: 9}),
        )
        assert (special.text, special.finish_reason) == (text.decode(model, [A]), "stop")
