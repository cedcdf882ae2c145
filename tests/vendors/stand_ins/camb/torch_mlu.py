"""Stands in for torch_mlu, whose `multinomial` cannot draw with replacement."""

import torch

_multinomial = torch.multinomial


def multinomial(weights, num_samples, replacement=False, **options):
    assert not replacement, "an MLU cannot draw with replacement"
    return _multinomial(weights, num_samples, **options)


torch.multinomial = multinomial
