"""Sampling."""

import math

import torch


def top_k_top_p(spec, logits, top_k, top_p, max_k):
    results = []
    for index, row in enumerate(logits):
        kept = row.sort(descending=True).values[: None if top_k is None else top_k[index]]
        kept = kept[kept.isfinite()]
        if top_p is not None and top_p[index] < 1:
            kept = kept[: int((kept.softmax(0).cumsum(0) < top_p[index]).sum()) + 1]
        results.append((row.clamp(min=kept[-1]) - kept[0]).exp())
    return [torch.stack(results)]


def draw(spec, logits, seeds, positions):
    def mix(word):
        for multiplier in (0x2C9277B5, 0x5BD1E36B):
            word %= 2**32
            word = (word ^ word >> 16) * multiplier % 2**32
        return word ^ word >> 16

    def winner(shares, key, first):
        words = [mix(key ^ mix((first + place) * 0x61C88647)) for place in range(len(shares))]
        return int((shares / torch.tensor([-math.log1p(-(word + 0.5) / 2**32) for word in words])).argmax())

    tokens = []
    for row, seed, position in zip(logits, seeds.tolist(), positions.tolist(), strict=True):
        key, groups = (
            mix(mix(mix(seed) + (seed >> 32) * 0x61C88647) + position * 0x61C88647),
            row.exp().split(256),
        )
        group = winner(torch.stack([members.sum() for members in groups]), key, 256)
        tokens.append(256 * group + winner(groups[group], key, 0))
    return [torch.tensor(tokens)]
