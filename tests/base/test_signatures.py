"""Compares `find_rejected_call` with what Python does when the calls are really made."""

import inspect
import itertools
import random

from dlpatch.base.signatures import find_rejected_call


def random_function(rng):
    names = rng.sample("abc", rng.randint(0, 3))
    first, second = sorted(rng.randint(0, len(names)) for _ in range(2))
    defaults_from = rng.randint(0, second)
    positional = [
        f"{name}=0" if index >= defaults_from else name for index, name in enumerate(names[:second])
    ]
    keywords = [name + rng.choice(["", "=0"]) for name in names[second:]]
    parts = [*positional[:first], "/", *positional[first:]] if first else positional
    if rng.random() < 0.4:
        parts.append("*args")
    elif keywords:
        parts.append("*")
    parts += keywords
    if rng.random() < 0.4:
        parts.append("**kwargs")
    return eval(f"lambda {', '.join(parts)}: None")


def accepted_calls(function):
    calls = set()
    for count, size in itertools.product(range(5), range(5)):
        for keywords in itertools.combinations("abcz", size):
            try:
                function(*range(count), **dict.fromkeys(keywords))
            except TypeError:
                continue
            calls.add((count, keywords))
    return calls


def test_the_verdict_agrees_with_trying_every_call():
    rng = random.Random(0)
    functions = [random_function(rng) for _ in range(70)]
    known = [(inspect.signature(function), accepted_calls(function)) for function in functions]
    verdicts = []
    for (original, wanted), (candidate, offered) in itertools.product(known, repeat=2):
        verdicts.append(wanted <= offered)
        assert (find_rejected_call(original, candidate) is None) == verdicts[-1], (original, candidate)
    assert 200 < sum(verdicts) < len(verdicts) - 200
