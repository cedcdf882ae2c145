"""DeepSeek-V4's pooling, attention and hyper-connections."""

import torch


def sequences(cache, batch):
    """Yields each token's sequence, as a function from a position to its row, and the token's position."""
    size = cache.shape[1]
    tables = [
        table for table, new in zip(batch.block_table, batch.query_lens, strict=True) for _ in range(new)
    ]
    for table, position in zip(tables, batch.positions, strict=True):
        yield (lambda place, table=table: cache[table[place // size], place % size, 0]), position


def pool_tokens(spec, cache, bias, batch):
    result = cache.new_zeros(len(batch.slots), spec.size)
    for token, (row, end) in enumerate(sequences(cache, batch)):
        if (end + 1) % spec.ratio:
            continue
        total = weight = 0
        for place in range(max(0, end + 1 - spec.ratio * (1 + spec.overlaps)), end + 1):
            part = slice(spec.size, None) if spec.overlaps and place > end - spec.ratio else slice(spec.size)
            share = (row(place)[spec.width :] + bias[place % spec.ratio])[part].exp()
            total, weight = total + share * row(place)[: spec.width][part], weight + share
        result[token] = total / weight
    return [result, cache]


def partial_attention(spec, query, cache, indices, batch):
    result, logs = torch.zeros_like(query), query.new_full(query.shape[:2], -torch.inf)
    for token, (row, _) in enumerate(sequences(cache, batch)):
        if entries := [row(place) for place in indices[token].tolist() if place >= 0]:
            scores = query[token] @ torch.stack(entries).T * spec.scale
            result[token], logs[token] = scores.softmax(-1) @ torch.stack(entries), scores.logsumexp(-1)
    return [result, logs, cache]


def hyper_mix(spec, x, weight, scale, base):
    count = spec.streams
    sizes = [count, count, count * count][: len(scale)]
    logits = torch.nn.functional.rms_norm(x.flatten(1), [count * spec.size], eps=spec.norm_eps) @ weight.T
    reads, *others = (logits * scale.repeat_interleave(torch.tensor(sizes)) + base).split(sizes, -1)
    block_input = torch.einsum("ts,tsd->td", reads.sigmoid() + spec.eps, x)
    if not spec.rounds:
        return [block_input]
    mix = others[1].reshape(-1, count, count).softmax(-1) + spec.eps
    for round_ in range(spec.rounds):
        if round_:
            mix = mix / (mix.sum(-1)[:, :, None] + spec.eps)
        mix = mix / (mix.sum(-2)[:, None, :] + spec.eps)
    return [block_input, 2 * others[0].sigmoid(), mix]
