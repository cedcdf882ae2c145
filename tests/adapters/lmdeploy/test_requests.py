"""The checks of a request, and the server's logits processors."""

import pickle
from types import SimpleNamespace

import pytest
import torch

from dlpatch.engines.lmdeploy.serving.logits_processors import LogitBias, Penalties
from dlpatch.engines.lmdeploy.serving.requests import ignored_field_error, token_error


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
    assert message in token_error(prompt, SimpleNamespace(**config), 100)


@pytest.mark.parametrize(
    ("fields", "remedy"),
    [
        ({"n": 2}, "one request for each sample"),
        ({"logprobs": 1}, "Leave out `logprobs`"),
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
    penalties = Penalties(presence=1.0, frequency=0.25)
    penalties.start_after([4, 1, 2], padding=4)
    logits = pickle.loads(pickle.dumps(penalties))(torch.tensor([4, 4, 1, 2, 3, 2, 3, 4]), torch.zeros(5))
    assert logits.tolist() == [0, 0, -1.25, -1.5, 0]


def test_a_logit_bias_is_added_after_pickling():
    bias = pickle.loads(pickle.dumps(LogitBias({2: -3.0, 0: 0.5})))
    assert bias(torch.tensor([1]), torch.ones(3)).tolist() == [1.5, 1, -2]
