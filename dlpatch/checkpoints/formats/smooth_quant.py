"""lmdeploy's own format: 8-bit weights with a scale for each output."""

from __future__ import annotations

from dlpatch.checkpoints.files import FLOATS
from dlpatch.checkpoints.formats.floats import fp8_layer
from dlpatch.checkpoints.formats.integers import Integers
from dlpatch.checkpoints.formats.reader import Reader
from dlpatch.checkpoints.layer import Layer, Stored

__all__ = ["SmoothQuant"]


class SmoothQuant(Reader):
    def check_settings(self) -> None:
        self.description.check_keys(("quant_dtype",))
        self._dtype = str(self.settings.get("quant_dtype") or "int8").removeprefix("torch.")
        if self._dtype not in ("int8", "fp8", "float8_e4m3fn"):
            self.description.refuse(f"the quant_dtype {self._dtype}")

    def layer(self, stored: Stored) -> Layer | None:
        if "scale" not in stored or "weight" not in stored:
            return None
        if self._dtype != "int8":
            return fp8_layer(stored, "scale", None)
        shape, scheme = stored.take("weight", ["I8"], (None, None)), Integers(8, "dynamic")
        stored.take("scale", FLOATS, (shape[0], 1))
        return Layer(stored, scheme.op, shape, lambda it: scheme.weight(stored, it["weight"], it["scale"]))
