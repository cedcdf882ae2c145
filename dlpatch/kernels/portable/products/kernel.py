"""The product of a tile of rows with one matrix out of a stack, whose weights are unpacked on the way."""

import triton
import triton.language as tl

from dlpatch.kernels.portable.functions import activate, nearest

__all__ = ["multiply"]


@triton.jit
def _unpacked(stored: tl.tensor, FORMAT: tl.constexpr, BITS: tl.constexpr) -> tl.tensor:
    """Returns the numbers that the stored ones stand for, before any zero point and scale."""
    values = stored
    if BITS == 4:
        values = tl.interleave(stored & 15, stored >> 4)
    # Few devices have the small floats. Moved into a float16, their bits mean the same but for a factor.
    if FORMAT == "fp8":
        bits = values.to(tl.uint16)
        values = (((bits & 127) << 7) | ((bits & 128) << 8)).to(tl.float16, bitcast=True) * 256.0
    elif FORMAT == "fp4":
        bits = values.to(tl.uint16)
        values = (((bits & 7) << 9) | ((bits & 8) << 12)).to(tl.float16, bitcast=True) * 16384.0
    elif FORMAT == "int4":
        values = values.to(tl.int8) - 8
    return values


@triton.jit(do_not_specialize=["count", "tiles", "band", "first_held"])
def multiply(
    x: tl.tensor, x_steps: tl.tensor, weight: tl.tensor, scales: tl.tensor, zeros: tl.tensor,
    fixed_step: tl.tensor, fixed_zero: tl.tensor, bias: tl.tensor, out: tl.tensor, ids: tl.tensor,
    order: tl.tensor, spans: tl.tensor, count: tl.tensor, tiles: tl.tensor, band: tl.tensor,
    first_held: tl.tensor, x_stride: tl.tensor, HELD: tl.constexpr, REPEAT: tl.constexpr,
    INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, FORMAT: tl.constexpr, BITS: tl.constexpr,
    GROUP: tl.constexpr, SHARED: tl.constexpr, GATE: tl.constexpr, LIMIT: tl.constexpr, ALPHA: tl.constexpr,
    BETA: tl.constexpr, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr,
) -> None:  # fmt: skip
    """Fills `count` rows of out. Row r comes from row r // REPEAT of x.

    A tile's rows are a span of `order`, or one row whose matrix `ids` names, or else consecutive.
    GROUP inputs have one scale, and so have SHARED consecutive inputs of any step. With GATE, the matrix has
    twice the OUTPUTS, and the activation is applied here.
    """
    # A band of tiles takes the same weights at the same time, so that they come from the device's cache.
    tile, part = tl.program_id(1) * band + tl.program_id(0) % band, tl.program_id(0) // band
    if tile >= tiles:
        return
    if spans is not None:
        matrix = tl.load(spans + 3 * tile).to(tl.int64)
        first, stop = tl.load(spans + 3 * tile + 1), tl.load(spans + 3 * tile + 2)
    elif ids is not None:
        matrix = tl.load(ids + tile).to(tl.int64) - first_held
        first, stop = tile, tile + ((matrix >= 0) & (matrix < HELD)).to(tl.int32)
    else:
        matrix = tl.zeros([], tl.int64)
        first, stop = tile * M, count
    if first >= stop:
        return
    row = first + tl.arange(0, M)
    is_row = row < stop
    if order is not None:
        row = tl.load(order + row, is_row, 0)
    source = (row // REPEAT).to(tl.int64)

    lane = part * N + tl.arange(0, N)
    if GATE is not None:
        # Each gate lies beside its value.
        line = matrix * (2 * OUTPUTS) + lane % 2 * OUTPUTS + tl.minimum(lane // 2, OUTPUTS - 1)
    else:
        line = matrix * OUTPUTS + tl.minimum(lane, OUTPUTS - 1)

    dtype: tl.constexpr = out.dtype.element_ty
    PACK: tl.constexpr = 2 if BITS == 4 else 1
    GROUPS: tl.constexpr = INPUTS // GROUP
    # A scale that changes within a step must meet the weights before the product does.
    SCALES_FIRST: tl.constexpr = GROUPS > 1 and SHARED < K
    IN_INTEGERS: tl.constexpr = x_steps is not None and not SCALES_FIRST
    depth, stored_depth = tl.arange(0, K)[None, :], tl.arange(0, K // PACK)[None, :]
    inputs = x + source[:, None] * x_stride + depth
    weights = weight + line[:, None] * (INPUTS // PACK) + stored_depth
    if fixed_step is not None:
        step, zero = tl.load(fixed_step + matrix), tl.load(fixed_zero + matrix)
    total = tl.zeros([M, N], tl.int32 if IN_INTEGERS and GROUPS == 1 else tl.float32)
    for start in range(0, INPUTS, K):
        if INPUTS % K == 0:
            a = tl.load(inputs + start, is_row[:, None], 0)
            b = tl.load(weights + start // PACK)
        else:
            a = tl.load(inputs + start, is_row[:, None] & (depth < INPUTS - start), 0)
            b = tl.load(weights + start // PACK, stored_depth < (INPUTS - start) // PACK, 0)
        if fixed_step is not None:
            # Less its zero point, an input may not fit into int8. Every float dtype holds it exactly.
            whole = nearest(tl.div_rn(a.to(tl.float32), step)) + zero
            a = tl.minimum(tl.maximum(whole, -128.0), 127.0) - zero
        if scales is not None:
            b = _unpacked(b, FORMAT, BITS)
        if SCALES_FIRST:
            groups = tl.minimum((start + tl.arange(0, K // SHARED) * SHARED) // GROUP, GROUPS - 1)
            places = line[:, None] * GROUPS + groups[None, :]
            b = tl.reshape(b.to(tl.float32), [N, K // SHARED, SHARED])
            if zeros is not None:
                b -= tl.load(zeros + places).to(tl.float32)[:, :, None]
            b = tl.reshape(b * tl.load(scales + places).to(tl.float32)[:, :, None], [N, K])
        elif zeros is not None:
            b = b.to(tl.float32) - tl.load(zeros + line * GROUPS + start // GROUP).to(tl.float32)[:, None]
        if not IN_INTEGERS:
            a, b = a.to(dtype), b.to(dtype)
        if GROUPS > 1 and not SCALES_FIRST:
            product = tl.dot(a, tl.trans(b), input_precision="ieee").to(tl.float32)
            total += product * tl.load(scales + line * GROUPS + start // GROUP).to(tl.float32)[None, :]
        else:
            total = tl.dot(a, tl.trans(b), total, input_precision="ieee", out_dtype=total.dtype)

    result = total.to(tl.float32)
    if scales is not None and GROUPS == 1:
        result *= tl.load(scales + line).to(tl.float32)[None, :]
    if x_steps is not None:
        result *= tl.load(x_steps + source, is_row, 0.0)[:, None]
    if fixed_step is not None:
        result *= step
    if bias is not None:
        result += tl.load(bias + line).to(tl.float32)[None, :]
    if GATE is not None:
        gates, values = tl.split(tl.reshape(result, [M, N // 2, 2]))
        if LIMIT is not None:
            gates, values = tl.minimum(gates, LIMIT), tl.minimum(tl.maximum(values, -LIMIT), LIMIT)
            result = gates * activate(ALPHA * gates, "sigmoid") * (values + BETA)
        else:
            result = activate(gates, GATE) * values
        column = part * (N // 2) + tl.arange(0, N // 2)[None, :]
    else:
        column = lane[None, :]
    tl.store(out + row.to(tl.int64)[:, None] * OUTPUTS + column, result, is_row[:, None] & (column < OUTPUTS))
