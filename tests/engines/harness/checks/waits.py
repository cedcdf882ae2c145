"""Counts the host's waits for the device in whole decode steps, from one forward pass to the next."""

from collections import Counter
from dataclasses import replace

from tests.engines.harness import text
from tests.engines.harness.protocol import Sampling

TOKENS = 24


def samplings(model):
    """Returns a request for each option that acts in a step. Each goes on for `TOKENS` tokens."""
    random = {"temperature": 0.9}
    options = {
        "greedy": {},
        "temperature": random,
        "top_k": {**random, "top_k": 5},
        "top_p": {**random, "top_p": 0.8},
        "min_p": {**random, "min_p": 0.1},
        "seed": {**random, "top_p": 0.9, "seed": 3},
        "presence_penalty": {"presence_penalty": 1.0},
        "frequency_penalty": {"frequency_penalty": 0.5},
        "repetition_penalty": {"repetition_penalty": 1.3},
        "logit_bias": {"logit_bias": {20: 2.0, 21: -3.0}},
        "bad_words": {"bad_words": [text.decode(model, [300])]},
        "min_tokens": {"min_tokens": TOKENS, "stop_token_ids": [31]},
        "logprobs": {"logprobs": 3},
        "regex": {"regex": "[0-9]{400}"},
    }
    return {name: Sampling(TOKENS, **given) for name, given in options.items()}


def available(api):
    """Returns those of `samplings` that the engine has in this interface."""

    def works(sampling):
        given = sampling.given().keys() - {"max_tokens"}
        return not any(api.driver.gap(option, api.interface) for option in given)

    chosen = samplings(api.model)
    if api.driver.gap("stop_token_ids", api.interface):
        chosen["min_tokens"] = replace(chosen["min_tokens"], stop_token_ids=None)
    return {name: sampling for name, sampling in chosen.items() if works(sampling)}


def in_decode_steps(observed, generate):
    """Returns how many decode steps followed another while `generate` ran, and the waits between those."""
    first = len(observed.steps())
    generate()
    steps, waits = observed.steps()[first:], observed.waits()[first:]
    # A graph is captured in the second step of its size, and that waits.
    decodes = [all(part.new == 1 and part.cached for part in step) for step in steps]
    counted = [
        i for i in range(3, len(waits)) if all(decodes[i - 3 : i + 1]) and len(steps[i - 3]) == len(steps[i])
    ]
    return len(counted), sum((waits[index] for index in counted), Counter())


def during(observed, generate):
    """Returns all waits between the first and the last forward pass that `generate` causes."""
    first = len(observed.steps())
    generate()
    return sum(observed.waits()[first + 1 :], Counter())


def assert_one_wait_a_step(observed, generate):
    steps, places = in_decode_steps(observed, generate)
    assert steps >= TOKENS // 3, "too few decode steps followed each other"
    # With two steps under way, the first and the last wait may fall on either side of the count.
    assert steps // 2 < places.total() <= steps + 1, f"{steps} steps waited more than once: {dict(places)}"
    return places
