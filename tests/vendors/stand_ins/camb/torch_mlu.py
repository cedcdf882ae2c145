"""Stands in for torch_mlu, which torch loads unasked. Its `multinomial` cannot draw with replacement."""

import torch

from tests.vendors.stand_ins.runtime import Runtime

_multinomial = torch.multinomial


def multinomial(weights, num_samples, replacement=False, **options):
    assert not replacement, "an MLU cannot draw with replacement"
    return _multinomial(weights, num_samples, **options)


def autoload():
    """Importing the module has done it all."""


torch.mlu = Runtime("MLUGraph")
torch.multinomial = multinomial
