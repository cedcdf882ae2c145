"""The gated delta rule: token by token in a decode, and in chunks through a prompt."""

from __future__ import annotations

import triton
import triton.language as tl
from torch import Tensor

from dlpatch.kernels import contracts
from dlpatch.kernels.batch import Batch
from dlpatch.kernels.portable.base import Portable, cdiv, dense, padded
from dlpatch.kernels.portable.functions import activate, softplus
from dlpatch.kernels.portable.recurrent.chains import ROW_ARGUMENTS, chain_from, row_arguments

__all__ = ["KERNELS"]

_STATE_VALUES = 4096
_CHUNK = 16


@triton.jit
def _log_decay(step: tl.tensor, rate: tl.tensor, FLOOR: tl.constexpr) -> tl.tensor:
    return -rate * softplus(step) if FLOOR is None else FLOOR * activate(rate * step, "sigmoid")


@triton.jit
def _unit_rows(x: tl.tensor) -> tl.tensor:
    wide = x.to(tl.float32)
    return wide * tl.rsqrt(tl.sum(wide * wide, 1) + 1e-6)[:, None]


@triton.jit
def _chunk(
    state: tl.tensor, q: tl.tensor, k: tl.tensor, v: tl.tensor, log_decay: tl.tensor, beta: tl.tensor,
    TOKENS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Takes the state through TOKENS at once, and returns it with their answers, as the reference does."""
    own, other = tl.arange(0, TOKENS)[:, None], tl.arange(0, TOKENS)[None, :]
    # Each pair's decay is summed by itself. A difference of two long sums would lose its digits.
    between = tl.exp(tl.cumsum(tl.where(own > other, log_decay[:, None], 0.0), 0))
    since_start = tl.exp(tl.cumsum(log_decay, 0))[:, None]
    until_end = tl.sum(tl.where(own == TOKENS - 1, between, 0.0), 0)[:, None]
    earlier = tl.dot(k, tl.trans(k), input_precision="ieee") * between * beta[:, None]
    # What a token stores depends on what the earlier ones have stored. Inverted blocks double in each round.
    inverse = tl.where(own == other, 1.0, tl.where((own == other + 1) & (other % 2 == 0), -earlier, 0.0))
    for level in tl.static_range(1, 8):
        if (1 << level) < TOKENS:
            joins = (own >> level == (other >> level) + 1) & ((other >> level) % 2 == 0)
            joined = tl.dot(inverse, tl.where(joins, earlier, 0.0), input_precision="ieee")
            inverse -= tl.dot(joined, inverse, input_precision="ieee")
    before = tl.trans(state.to(k.dtype))
    missing = beta[:, None] * (v - since_start * tl.dot(k, before, input_precision="ieee"))
    stored = tl.dot(inverse, missing, input_precision="ieee")
    found = tl.where(own >= other, tl.dot(q, tl.trans(k), input_precision="ieee") * between, 0.0)
    answers = since_start * tl.dot(q, before, input_precision="ieee")
    answers = tl.dot(found.to(k.dtype), stored.to(k.dtype), answers, input_precision="ieee")
    kept = state * tl.exp(tl.sum(log_decay))
    return tl.dot(tl.trans((stored * until_end).to(k.dtype)), k, kept, input_precision="ieee"), answers


@triton.jit(do_not_specialize=ROW_ARGUMENTS)
def _delta(
    starts: tl.tensor, kv_lens: tl.tensor, reads: tl.tensor, writes: tl.tensor, rows: tl.tensor,
    query: tl.tensor, key: tl.tensor, value: tl.tensor, dt: tl.tensor, beta: tl.tensor, a_log: tl.tensor,
    dt_bias: tl.tensor, state: tl.tensor, out: tl.tensor, query_token: tl.tensor, query_head: tl.tensor,
    key_token: tl.tensor, key_head: tl.tensor, value_token: tl.tensor, value_head: tl.tensor,
    dt_token: tl.tensor, dt_head: tl.tensor, beta_token: tl.tensor, beta_head: tl.tensor,
    slot_stride: tl.tensor, HEADS: tl.constexpr, GROUP: tl.constexpr, KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr, BY_CHANNEL: tl.constexpr, FLOOR: tl.constexpr, BETA_SCALE: tl.constexpr,
    SCALE: tl.constexpr, TOKENS: tl.constexpr, ROWS: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    """Takes ROWS of one head's state, which depend on no others, through a chain, TOKENS at a time."""
    first, head = tl.program_id(0), tl.program_id(1).to(tl.int64)
    stop, has_past = chain_from(starts, kv_lens, reads, writes, rows, first)
    if stop == first:
        return
    line, channel = tl.program_id(2) * ROWS + tl.arange(0, ROWS), tl.arange(0, WIDTH)[None, :]
    is_line, is_channel = line < VALUE_DIM, channel < KEY_DIM
    own = state + (head * VALUE_DIM + line[:, None]) * KEY_DIM + channel
    is_read = is_line[:, None] & (channel < KEY_DIM * has_past)
    memory = tl.load(own + tl.load(reads + first).to(tl.int64) * slot_stride, is_read, 0.0)
    rate = tl.exp(tl.load(a_log + head).to(tl.float32))
    if BY_CHANNEL:
        shift = tl.load(dt_bias + head * KEY_DIM + channel, is_channel, 0.0).to(tl.float32)
    else:
        shift = tl.load(dt_bias + head).to(tl.float32)
    queries, keys = query + head // GROUP * query_head + channel, key + head // GROUP * key_head + channel
    values, results = value + head * value_head + line, out + head * VALUE_DIM + line
    steps, logits = dt + head * dt_head, beta + head * beta_head
    # No thread may write the state while another has yet to read it.
    tl.debug_barrier()
    for row in range(first, stop):
        current, end = memory.to(tl.float32), tl.load(starts + row + 1)
        for begin in range(tl.load(starts + row), end, TOKENS):
            if TOKENS == 1:
                token = tl.cast(begin, tl.int64)
                q = _unit_rows(tl.load(queries + token * query_token, is_channel, 0.0))
                k = _unit_rows(tl.load(keys + token * key_token, is_channel, 0.0))
                v = tl.load(values + token * value_token, is_line, 0.0).to(tl.float32)
                if BY_CHANNEL:
                    step = tl.load(steps + token * dt_token + channel, is_channel, 0.0).to(tl.float32)
                else:
                    step = tl.load(steps + token * dt_token).to(tl.float32)
                share = BETA_SCALE * activate(tl.load(logits + token * beta_token).to(tl.float32), "sigmoid")
                current *= tl.exp(_log_decay(step + shift, rate, FLOOR))
                current += (share * (v - tl.sum(current * k, 1)))[:, None] * k
                tl.store(results + token * (HEADS * VALUE_DIM), SCALE * tl.sum(current * q, 1), is_line)
            else:
                # A token beyond the end has no key and no decay, so it leaves the state as it is.
                token = (begin + tl.arange(0, TOKENS)).to(tl.int64)
                is_token = token < end
                has_key, has_value = is_token[:, None] & is_channel, is_token[:, None] & is_line[None, :]
                q = _unit_rows(tl.load(queries + token[:, None] * query_token, has_key, 0.0))
                k = _unit_rows(tl.load(keys + token[:, None] * key_token, has_key, 0.0))
                v = tl.load(values[None, :] + token[:, None] * value_token, has_value, 0.0).to(tl.float32)
                step = tl.load(steps + token * dt_token, is_token, 0.0).to(tl.float32)
                logit = tl.load(logits + token * beta_token, is_token, 0.0).to(tl.float32)
                current, answers = _chunk(
                    current, q.to(out.dtype.element_ty), k.to(out.dtype.element_ty), v,
                    tl.where(is_token, _log_decay(step + shift, rate, FLOOR), 0.0),
                    BETA_SCALE * activate(logit, "sigmoid"), TOKENS,
                )  # fmt: skip
                tl.store(results[None, :] + token[:, None] * (HEADS * VALUE_DIM), SCALE * answers, has_value)
        memory = current.to(memory.dtype)
        tl.store(
            own + tl.load(writes + row).to(tl.int64) * slot_stride, memory, is_line[:, None] & is_channel
        )


class GatedDelta(Portable, contracts.GatedDelta):
    @classmethod
    def too_large(cls, spec: contracts.GatedDeltaSpec) -> str | None:
        is_wide = spec.key_dim > _STATE_VALUES
        return f"the Triton kernel takes keys of at most {_STATE_VALUES}" if is_wide else None

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, dt: Tensor, beta: Tensor, a_log: Tensor,
        dt_bias: Tensor, state: Tensor, batch: Batch,
    ) -> Tensor:  # fmt: skip
        spec, out = self.spec, value.new_empty(value.shape)
        if batch:
            inputs = *map(dense, (query, key, value, dt)), beta
            width = padded(spec.key_dim, 16)
            lines = min(padded(spec.value_dim, 16), _STATE_VALUES // width)
            # A chunk needs one decay for each token, and room for its queries, its keys and the state.
            need = (4 * _CHUNK + 2 * lines) * width * spec.dtype.itemsize
            has_chunks = not spec.decay_by_channel and lines >= 16 and need <= self.limits.shared_memory
            tokens = _CHUNK if has_chunks and not batch.is_decode else 1
            _delta[len(batch), spec.value_heads, cdiv(spec.value_dim, lines)](
                *row_arguments(batch), *inputs, dense(a_log), dt_bias.contiguous(), state, out,
                *(stride for x in inputs for stride in x.stride()[:2]), state.stride(0),
                spec.value_heads, spec.value_heads // spec.key_heads, spec.key_dim, spec.value_dim,
                spec.decay_by_channel, spec.decay_floor, spec.beta_scale, spec.key_dim**-0.5,
                tokens, lines, width, num_stages=2,
            )  # fmt: skip
        return out


KERNELS = (GatedDelta,)
