"""FP8 and the MX formats. They run as weight-only formats, so the scales of their inputs are not used."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from math import ceil, gcd

import torch
from torch import Tensor

from dlpatch.checkpoints.files import FLOATS
from dlpatch.checkpoints.formats.integers import fields
from dlpatch.checkpoints.formats.reader import Reader
from dlpatch.checkpoints.layer import Layer, Stored
from dlpatch.checkpoints.weight import Weight
from dlpatch.kernels.contracts import Fp4Linear, Fp8Linear

__all__ = ["MX_GROUP", "Fp8", "Mxfp4", "fp4_layer", "fp8_layer"]

MX_GROUP = 32
#: An MX scale is an exponent alone, in a byte.
_EXPONENTS = ("U8", "F8_E8M0")
_SKIP_LISTS = ("ignore", "ignored_layers", "modules_to_not_convert", "modules_to_convert")
#: The tensors that hold all experts' projections of one layer.
_STACKS = ("gate_up_proj", "down_proj")


def _scales(stored: Tensor) -> Tensor:
    is_exponent = stored.element_size() == 1
    return (stored.view(torch.uint8).float() - 127).exp2() if is_exponent else stored.float()


def fp8_layer(stored: Stored, scale: str, block: Sequence[int] | None, role: str = "weight") -> Layer:
    """Reads scales by tensor, by channel, or by a block of that many outputs and inputs.

    A stack of experts, which has another role than "weight", has its inputs first.
    """
    is_stack = role != "weight"
    *experts, out, width = stored.take(role, ["F8_E4M3"], (None,) * (2 + is_stack))
    shapes: list[tuple[int, ...]] = [(), (1,), (1, 1), (out,), (out, 1)]
    if block:
        shapes = [(*experts, ceil(out / block[0]), ceil(width / block[1]))]
    stored.take(scale, (*FLOATS, *_EXPONENTS), *shapes)
    rows, columns = block or (1, width)
    if is_stack:
        out, width, rows, columns = width, out, columns, rows

    def unpack(tensors: Mapping[str, Tensor]) -> Weight:
        values, scales = tensors[role].view(torch.uint8), _scales(tensors[scale])
        if is_stack:
            values, scales = values.mT, scales.mT
        if not block:
            return Weight(Fp8Linear, values, scales.reshape(-1, 1).expand(out, 1))
        # A shorter last block makes the groups smaller.
        size = gcd(width, columns)
        scales = scales.repeat_interleave(rows, -2)[..., :out, torch.arange(0, width, size) // columns]
        return Weight(Fp8Linear, values.flatten(0, -2), scales.flatten(0, -2))

    return Layer(stored, Fp8Linear, (*experts, out, width), unpack, role, is_transposed=is_stack)


def fp4_layer(stored: Stored, values: str, scale: str, role: str = "weight") -> Layer:
    """Reads MXFP4, with two values in a byte. A stack of experts has an axis for the bytes of a group."""
    is_stack = role != "weight"
    if is_stack:
        *rows, groups, _ = stored.take(values, ["U8"], (None, None, None, MX_GROUP // 2))
    else:
        *rows, pairs = stored.take(values, ["U8", "I8"], (None, None))
        groups = 2 * pairs // MX_GROUP
    stored.take(scale, _EXPONENTS, (*rows, groups))

    def unpack(tensors: Mapping[str, Tensor]) -> Weight:
        scales = _scales(tensors[scale]).flatten(0, -2)
        return Weight(Fp4Linear, fields(tensors[values], 4).view(len(scales), -1), scales)

    return Layer(stored, Fp4Linear, (*rows, groups * MX_GROUP), unpack, role, is_transposed=is_stack)


class Fp8(Reader):
    def check_settings(self) -> None:
        of_inputs = ("activation_scheme", "activation_scale_ub")
        known = ("fmt", "scale_fmt", "weight_block_size", "weight_per_tensor", "act_per_tensor", "dequantize")
        self.description.check_keys((*known, *of_inputs, *_SKIP_LISTS, "kv_cache_scheme", "expert_dtype"))
        if (kind := self.settings.get("fmt") or "e4m3") != "e4m3":
            self.description.refuse(f"the fmt {kind}")

    def layer(self, stored: Stored) -> Layer | None:
        scale = next((role for role in ("weight_scale_inv", "weight_scale", "scale") if role in stored), None)
        if scale is None or (scale == "scale" and "weight" not in stored):
            return None
        stored.ignore(
            "input_scale", "input_scale_ub", "activation_scale", "output_scale", "k_scale", "v_scale"
        )
        if "weight" in stored and stored.headers["weight"].dtype in ("I8", "U8"):
            # DeepSeek-V4's experts.
            return fp4_layer(stored, "weight", scale)
        default = (1, MX_GROUP) if stored.headers[scale].dtype in _EXPONENTS else None
        return fp8_layer(stored, scale, self.settings.get("weight_block_size") or default)

    def layers(self, new_stored: Callable[[], Stored]) -> list[Layer]:
        block = self.settings.get("weight_block_size")
        stacks = [role for role in _STACKS if block and f"{role}_scale_inv" in new_stored()]
        layers = [fp8_layer(new_stored(), f"{role}_scale_inv", block, role) for role in stacks]
        return layers or super().layers(new_stored)


class Mxfp4(Reader):
    """gpt-oss's format, in which only the experts are quantised."""

    def check_settings(self) -> None:
        self.description.check_keys((*_SKIP_LISTS, "dequantize"))

    def layers(self, new_stored: Callable[[], Stored]) -> list[Layer]:
        stacks = [role for role in _STACKS if f"{role}_blocks" in new_stored()]
        return [fp4_layer(new_stored(), f"{role}_blocks", f"{role}_scales", role) for role in stacks]
