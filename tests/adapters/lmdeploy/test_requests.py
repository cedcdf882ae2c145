"""The checks of a request, and the server's logits processors."""

import pickle
from types import SimpleNamespace

import pytest
import torch

from dlpatch.engines.lmdeploy.serving.bodies import body_error
from dlpatch.engines.lmdeploy.serving.logits_processors import LogitBias, Penalties
from dlpatch.engines.lmdeploy.serving.requests import ignored_field_error, token_error
from dlpatch.engines.lmdeploy.serving.stops import StopFinder


class CompletionRequest(SimpleNamespace):
    pass


class ChatCompletionRequest(SimpleNamespace):
    pass


def test_the_first_and_the_last_token_id_are_valid():
    assert token_error([0, 99], SimpleNamespace(stop_token_ids=[99], bad_token_ids=None), 100) is None


@pytest.mark.parametrize(
    ("prompt", "config", "message"),
    [
        ([], {}, "The prompt has no tokens"),
        ([5, 100], {}, "100 in the prompt"),
        ([-1], {}, "-1 in the prompt"),
        ([1.5], {}, "1.5 in the prompt"),
        ([5], {"stop_token_ids": [100]}, "100 in stop_token_ids"),
        ([5], {"bad_token_ids": ["a"]}, "'a' in bad_token_ids"),
    ],
)
def test_an_invalid_token_is_named(prompt, config, message):
    lists = {"stop_token_ids": None, "bad_token_ids": None}
    assert message in token_error(prompt, SimpleNamespace(**lists | config), 100)


@pytest.mark.parametrize(
    ("fields", "remedy"),
    [
        ({"n": 2}, "one request for each sample"),
        ({"logprobs": 1}, "Leave out `logprobs`"),
        ({"logprobs": 0}, "Leave out `logprobs`"),
        ({"echo": True}, "Leave out `echo`."),
        ({"echo": True, "logprobs": 1}, "Leave out `echo` and `logprobs`"),
        ({"suffix": "end"}, "Leave out `suffix`"),
    ],
)
def test_only_completions_refuse_the_fields_that_they_ignore(fields, remedy):
    assert remedy in ignored_field_error(CompletionRequest(**fields))
    assert ignored_field_error(ChatCompletionRequest(**fields)) is None


def test_fields_at_their_defaults_are_accepted():
    request = CompletionRequest(n=1, logprobs=None, echo=False, suffix=None, presence_penalty=0.0)
    assert ignored_field_error(request, ["presence_penalty", "n"]) is None


def test_an_older_release_refuses_more_fields():
    message = ignored_field_error(
        ChatCompletionRequest(n=1, presence_penalty=-0.5), ["n", "presence_penalty"]
    )
    assert "`presence_penalty`" in message and "upgrade lmdeploy" in message


def test_penalties_count_neither_the_prompt_nor_the_padding():
    penalties = Penalties(presence=1.0, frequency=0.25, prompt_tokens=3)
    logits = pickle.loads(pickle.dumps(penalties))(torch.tensor([-1, 4, 99, 2, 3, -1, 2, 3]), torch.zeros(5))
    assert logits.tolist() == [0, 0, -1.25, -1.5, 0]


def test_a_logit_bias_is_added_after_pickling():
    bias = pickle.loads(pickle.dumps(LogitBias({2: -3.0, 0: 0.5})))
    assert bias(torch.tensor([1]), torch.ones(3)).tolist() == [1.5, 1, -2]


SCHEMA = ["prompt", "stream", "min_p", "repetition_ngram_size", "repetition_ngram_threshold"]


@pytest.mark.parametrize(
    ("path", "body", "message"),
    [
        ("/generate", {"seed": 0}, "has no field `seed`"),
        ("/generate", {"min_p": "5"}, "min_p must be from 0 to 1"),
        ("/generate", {"min_p": float("nan")}, "`min_p` holds NaN"),
        ("/generate", {"prompt": "\ud800"}, "half of a surrogate pair"),
        ("/generate", {"repetition_ngram_size": 3}, "Give both or neither"),
        ("/v1/completions", {"prompt": []}, "a text or a list of texts"),
        ("/v1/completions", {"prompt": ["a", "b"], "stream": True}, "one request for each prompt"),
        ("/v1/responses", {"logit_bias": {"5": 1}}, "would ignore `logit_bias`"),
    ],
)
def test_a_body_that_would_be_followed_only_in_part_is_refused(path, body, message):
    assert message in body_error(path, body, SCHEMA)


def test_a_field_that_asks_for_nothing_is_accepted():
    body = {"prompt": ["a", "b"], "user": "me", "best_of": 1, "seed": None, "kwargs": {}, "with_cache": True}
    assert body_error("/v1/completions", body, SCHEMA) is None


@pytest.mark.parametrize(
    ("options", "sent", "ended_at"),
    [
        ({"words": ["e t"]}, ["on", ""], 2),
        ({"words": ["e t"], "keeps_word": True}, ["on", "e t"], 2),
        ({"words": ["e two three", "w"]}, ["on", "e t"], 2),
        ({"words": ["e two!", "ee!"]}, ["on", "", "e two three"], None),
        ({"words": ["e"], "min_tokens": 1}, ["one", " two", " thr"], 3),
    ],
)
def test_no_part_of_a_stop_string_is_sent(options, sent, ended_at):
    finder, pieces = StopFinder(**options), ["one", " two", " three"][: len(sent)]
    assert [finder.feed(piece, count, is_last=count == 3) for count, piece in enumerate(pieces, 1)] == sent
    assert finder.ended_at == ended_at
