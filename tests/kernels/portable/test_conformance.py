"""Every kernel against its contract's cases. The interpreter cannot compute in bfloat16."""

import pytest
import torch

from dlpatch.kernels.conformance.call import cases
from dlpatch.kernels.contracts import CONTRACTS
from tests.kernels.portable.common import LIMITS, NAMES, assert_right, tokens_of

# Fewer cores than a card has, so that some contexts are split and others are not.
CORES = 8


def sample(name):
    """Returns a short case of the last specs, which are the odd ones, and a prefill."""
    short, prefills = {}, []
    for call in cases(CONTRACTS[name], torch.float16, LIMITS):
        if 0 < tokens_of(call) <= 16:
            short.setdefault(call.spec, call)
        elif 16 < tokens_of(call) <= 70:
            prefills.append(call)
    return [*list(short.values())[-2:], *prefills[-1:]]


@pytest.mark.parametrize("name", NAMES)
def test_a_sample_of_the_cases(name):
    assert_right(sample(name), cores=CORES)


@pytest.mark.long
@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("name", NAMES)
def test_every_case(name, dtype):
    assert_right(cases(CONTRACTS[name], getattr(torch, dtype), LIMITS), cores=CORES)
