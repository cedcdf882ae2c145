import torch


def dispatch(spec, x, weights, ids, peers):
    held = spec.held_by(peers.rank)
    sums = x.new_zeros(len(held), spec.hidden_size)
    for count in peers.counts:
        for row, experts in zip(x[:count], ids[:count].tolist(), strict=True):
            for expert in filter(held.__contains__, experts):
                sums[expert - held.start] += row
    return [sums]


def combine(spec, outputs, weights, ids, peers):
    first = sum(peers.counts[: peers.rank])
    return [torch.stack([outputs[first : first + len(ids)]] * spec.ranks).sum(0)]
