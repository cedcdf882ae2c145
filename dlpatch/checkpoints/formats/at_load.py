"""Rounds a float checkpoint to FP8 as it loads, with a scale for each block of 128 outputs and inputs."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping

import torch
from torch import Tensor
from torch.nn import functional

from dlpatch.checkpoints.files import FLOATS, Header
from dlpatch.checkpoints.formats.floats import fp8_layer
from dlpatch.checkpoints.formats.reader import Reader
from dlpatch.checkpoints.layer import Layer, Stored
from dlpatch.checkpoints.weight import Weight
from dlpatch.kernels.contracts import Fp8Linear

__all__ = ["Fp8AtLoad"]

_BLOCK = 128
_SCALE = "scale"
# The projections of a decoder's layers. Routers, gates, tables and towers stay float.
_PROJECTION = re.compile(
    r"\.layers\.\d+\..*\.((q|k|v|o|out|qkv|q_a|q_b|kv_b|gate|up|down|gate_up)_proj|kv_a_proj_with_mqa"
    r"|in_proj_qkvz|w[123o]|wqkv)$"
)
_TOWER = re.compile(r"vis(ion|ual)|audio|encoder")


class Fp8AtLoad(Reader):
    """Its settings are `scale_fmt`, where "ue8m0" makes each scale a power of two, and `experts_only`."""

    def check_settings(self) -> None:
        if (kind := self.settings.get("scale_fmt")) not in (None, "ue8m0"):
            self.description.refuse(f"the scale format {kind}")

    def layers(self, new_stored: Callable[[], Stored]) -> list[Layer]:
        module, headers = new_stored().module, new_stored().headers
        if _TOWER.search(module) or (self.settings.get("experts_only") and ".experts" not in module):
            return []
        if "gate_up_proj" in headers and "down_proj" in headers:
            is_transposed = headers["gate_up_proj"].shape[1] == headers["down_proj"].shape[2]
            return [self._layer(new_stored(), role, is_transposed) for role in ("gate_up_proj", "down_proj")]
        is_matrix = "weight" in headers and len(headers["weight"].shape) == 2
        return [self._layer(new_stored(), "weight")] if is_matrix and _PROJECTION.search(module) else []

    def _layer(self, stored: Stored, role: str, is_transposed: bool = False) -> Layer:
        *experts, out, width = stored.take(role, FLOATS, (None, None), (None, None, None))
        if is_transposed:
            out, width = width, out
        file, blocks = stored.headers[role].file, (-(-out // _BLOCK), -(-width // _BLOCK))
        headers = {"weight": Header(file, "F8_E4M3", (out, width)), _SCALE: Header(file, "F32", blocks)}
        rounded = fp8_layer(Stored(stored.module, headers, stored.description), _SCALE, (_BLOCK, _BLOCK))

        def unpack(tensors: Mapping[str, Tensor]) -> Weight:
            matrices = (tensors[role].mT if is_transposed else tensors[role]).reshape(-1, out, width)
            parts = [rounded.unpack(self._rounded(matrix)) for matrix in matrices]
            values, scales = zip(*((part.values, part.scales) for part in parts), strict=True)
            return Weight(Fp8Linear, torch.cat(values), torch.cat(scales))

        return Layer(stored, Fp8Linear, (*experts, out, width), unpack, role, is_transposed)

    def _rounded(self, matrix: Tensor) -> dict[str, Tensor]:
        out, width = matrix.shape
        padded = functional.pad(matrix.float(), (0, -width % _BLOCK, 0, -out % _BLOCK))
        blocks = padded.view(len(padded) // _BLOCK, _BLOCK, -1, _BLOCK)
        largest = torch.finfo(torch.float8_e4m3fn).max
        scales = blocks.abs().amax((1, 3), keepdim=True).clamp(min=1e-10) / largest
        if self.settings.get("scale_fmt"):
            scales = scales.log2().ceil().exp2()
        values = (blocks / scales).clamp(-largest, largest).view(padded.shape)[:out, :width]
        return {"weight": values.to(torch.float8_e4m3fn).contiguous(), _SCALE: scales[:, 0, :, 0]}
