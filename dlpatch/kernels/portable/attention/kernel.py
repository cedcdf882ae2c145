"""Attention with a running softmax over a paged cache, and the merge of a context that was split."""

import triton
import triton.language as tl

from dlpatch.kernels.portable.cache import channel_offsets
from dlpatch.kernels.portable.functions import tanh

__all__ = ["attend", "merge"]


@triton.jit(
    do_not_specialize=[
        *("table", "starts", "kv_lens", "tiles", "owners", "skips"),
        *("table_stride", "chosen_stride", "chosen_width", "tree_width"),
    ]
)
def attend(
    query: tl.tensor, rope_query: tl.tensor, keys: tl.tensor, values: tl.tensor, rope_keys: tl.tensor,
    out: tl.tensor, partial: tl.tensor, log_sums: tl.tensor, places: tl.tensor, table: tl.tensor,
    starts: tl.tensor, kv_lens: tl.tensor, tiles: tl.tensor, owners: tl.tensor, chosen: tl.tensor,
    skips: tl.tensor, sinks: tl.tensor, slopes: tl.tensor, scales: tl.tensor, zeros: tl.tensor,
    table_stride: tl.tensor, chosen_stride: tl.tensor, chosen_width: tl.tensor, tree_width: tl.tensor,
    query_token: tl.tensor, query_head: tl.tensor, rope_token: tl.tensor, rope_head: tl.tensor,
    key_block: tl.tensor, value_block: tl.tensor, rope_block: tl.tensor, scale: tl.tensor,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, ROPE: tl.constexpr, BLOCK: tl.constexpr,
    RUN: tl.constexpr, ROPE_RUN: tl.constexpr, WINDOW: tl.constexpr, CHUNKED: tl.constexpr, CAP: tl.constexpr,
    UNMASKED_PASS: tl.constexpr, M: tl.constexpr, N: tl.constexpr, WIDTH: tl.constexpr,
    ROPE_WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    """Attends with M rows of one sequence and one head of the cache, over one split of the context.

    The rows of a sequence are its tokens, each with the GROUP heads that share the keys. `tiles` gives the
    sequence and the first row. Without it, each sequence has one token. With `chosen`, each token counts
    as a sequence, and `owners` has its row of the table. Without `values`, the keys are the values too.
    """
    LOG2_E: tl.constexpr = 1.4426950408889634
    tile, kv_head, split = tl.program_id(0) // KV_HEADS, tl.program_id(0) % KV_HEADS, tl.program_id(1)
    if tiles is not None:
        sequence, first_row = tl.load(tiles + 2 * tile), tl.load(tiles + 2 * tile + 1)
        start = tl.load(starts + sequence)
        count = tl.load(starts + sequence + 1) - start
    else:
        sequence, first_row = tile // ((GROUP + M - 1) // M), tile % ((GROUP + M - 1) // M) * M
        start, count = sequence, 1
        if owners is not None:
            sequence = tl.load(owners + sequence)
    row = first_row + tl.arange(0, M)
    is_row = row < count * GROUP
    # Spare rows repeat the last token, so that they need no mask until the end.
    step = tl.minimum(row // GROUP, count - 1)
    token, head = (start + step).to(tl.int64), kv_head * GROUP + row % GROUP
    blocks = table + sequence.to(tl.int64) * table_stride

    if chosen is not None:
        first, stop = 0, chosen_width
    else:
        cached = tl.load(kv_lens + sequence) - count
        position = cached + step
        first, stop = 0, cached + tl.minimum((first_row + M - 1) // GROUP + 1, count)
        in_branch = position
        if skips is not None:
            tree = skips + token[:, None] * (tree_width + 1)
            in_branch -= tl.load(skips + token * (tree_width + 1) + tree_width)
        if WINDOW is not None:
            reach = in_branch % WINDOW if CHUNKED else tl.minimum(in_branch, WINDOW - 1)
            first = tl.min(in_branch - reach)
    if partial is not None:
        share = ((stop - first + N - 1) // N + tl.num_programs(1) - 1) // tl.num_programs(1) * N
        first += split * share
        stop = tl.minimum(stop, first + share)
    # Every row sees all the keys before this one.
    middle = first
    if UNMASKED_PASS:
        middle += tl.maximum(tl.minimum(cached + first_row // GROUP, stop) - first, 0) // N * N

    channel = tl.arange(0, WIDTH)[None, :]
    is_channel = channel < DIM
    q = tl.load(query + token[:, None] * query_token + head[:, None] * query_head + channel, is_channel, 0.0)
    offsets = channel_offsets(kv_head, channel, DIM, BLOCK, RUN)
    if rope_keys is not None:
        rope_channel = tl.arange(0, ROPE_WIDTH)[None, :]
        rope_rows = rope_query + token[:, None] * rope_token + head[:, None] * rope_head
        rope_q = tl.load(rope_rows + rope_channel, rope_channel < ROPE, 0.0)
        rope_offsets = channel_offsets(kv_head, rope_channel, ROPE, BLOCK, ROPE_RUN)
    if scales is not None:
        of_key, of_value = kv_head * DIM + channel, (KV_HEADS + kv_head) * DIM + channel
        key_scale, key_zero = (
            tl.load(scales + of_key, is_channel, 0.0),
            tl.load(zeros + of_key, is_channel, 0.0),
        )
        value_zero = tl.load(zeros + of_value, is_channel, 0.0)
    if slopes is not None:
        slope = tl.load(slopes + head).to(tl.float32)[:, None] * LOG2_E

    # Scores are in powers of two. The largest starts finite, so that a row that sees no key gives no NaN.
    largest, total = tl.full([M], -1e30, tl.float32), tl.full([M], 0.0, tl.float32)
    if sinks is not None:
        largest = tl.where(split == 0, tl.load(sinks + head).to(tl.float32) * LOG2_E, largest)
        total = tl.where(split == 0, 1.0, total)
    mixed = tl.full([M, WIDTH], 0.0, tl.float32)
    for masked in tl.static_range(0 if UNMASKED_PASS else 1, 2):
        for begin in range(middle if masked else first, stop if masked else middle, N):
            place = begin + tl.arange(0, N)
            is_key = place < stop if masked else tl.full([N], 1, tl.int1)
            if chosen is not None:
                place = tl.load(chosen + start.to(tl.int64) * chosen_stride + place, is_key, -1)
                is_key = place >= 0
            # Nothing else is read: other slots may hold NaN, and other entries of the table anything.
            block = tl.load(blocks + place // BLOCK, is_key, 0).to(tl.int64)[:, None]
            within, inside = (place % BLOCK)[:, None], is_key[:, None] & is_channel
            k = tl.load(keys + block * key_block + within * RUN + offsets, inside, 0)
            if scales is not None:
                k = (k.to(tl.float32) - key_zero) * key_scale
            k = k.to(q.dtype)
            scores = tl.dot(q, tl.trans(k), input_precision="ieee")
            if rope_keys is not None:
                rope_places = rope_keys + block * rope_block + within * ROPE_RUN + rope_offsets
                rope_k = tl.load(rope_places, is_key[:, None] & (rope_channel < ROPE), 0.0)
                scores = tl.dot(rope_q, tl.trans(rope_k.to(rope_q.dtype)), scores, input_precision="ieee")
            if CAP is not None:
                scores = tanh(scores * (scale / CAP)) * (CAP * LOG2_E)
            else:
                scores *= scale * LOG2_E
            if chosen is not None:
                scores = tl.where(is_key[None, :], scores, -float("inf"))
            elif masked:
                distance = position[:, None] - place[None, :]
                sees = is_key[None, :] & (distance >= 0)
                if skips is not None:
                    skipped = tl.load(tree + tl.minimum(tl.maximum(distance, 0), tree_width))
                    sees &= skipped >= 0
                    distance -= skipped
                if WINDOW is not None:
                    sees &= distance <= reach[:, None]
                if slopes is not None:
                    scores -= slope * distance.to(tl.float32)
                scores = tl.where(sees, scores, -float("inf"))
            new_largest = tl.maximum(largest, tl.max(scores, 1))
            shares, kept = tl.exp2(scores - new_largest[:, None]), tl.exp2(largest - new_largest)
            largest, total = new_largest, total * kept + tl.sum(shares, 1)
            v = k
            if values is not None:
                v = tl.load(values + block * value_block + within * RUN + offsets, inside, 0)
                if scales is not None:
                    v = v.to(tl.float32) - value_zero
            mixed = tl.dot(shares.to(q.dtype), v.to(q.dtype), mixed * kept[:, None], input_precision="ieee")

    total = tl.maximum(total, 1e-30)
    mixed /= total[:, None]
    if scales is not None:
        mixed *= tl.load(scales + of_value, is_channel, 0.0)
    target, is_result = token * (KV_HEADS * GROUP) + head, is_row[:, None] & is_channel
    if partial is not None:
        own = tl.program_id(0).to(tl.int64) * M + tl.arange(0, M)
        tl.store(places + own, tl.where(is_row, target, -1))
        part = own * tl.num_programs(1) + split
        tl.store(log_sums + part, largest + tl.log2(total), is_row)
        tl.store(partial + part[:, None] * DIM + channel, mixed, is_result)
    else:
        tl.store(out + target[:, None] * DIM + channel, mixed, is_result)


@triton.jit(do_not_specialize=["splits"])
def merge(
    partial: tl.tensor, log_sums: tl.tensor, places: tl.tensor, out: tl.tensor, splits: tl.tensor,
    DIM: tl.constexpr, ROWS: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    own = tl.program_id(0).to(tl.int64)
    target = tl.load(places + own)
    if target < 0:
        return
    split, channel = tl.arange(0, ROWS), tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)
    part = own * splits + split
    sums = tl.load(log_sums + part, split < splits, -float("inf"))
    shares = tl.exp2(sums - tl.max(sums))
    inside = (split < splits)[:, None] & (channel < DIM)[None, :]
    parts = tl.load(partial + part[:, None] * DIM + channel[None, :], inside, 0.0)
    tl.store(out + target * DIM + channel, tl.sum(parts * shares[:, None], 0) / tl.sum(shares), channel < DIM)
