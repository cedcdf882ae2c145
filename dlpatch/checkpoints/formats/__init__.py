"""The formats. Each says how a layer is stored, and unpacks it onto one of the quantised ops."""

from dlpatch.checkpoints.formats.compressed_tensors import CompressedTensors
from dlpatch.checkpoints.formats.floats import Fp8, Mxfp4
from dlpatch.checkpoints.formats.modelslim import ModelSlim
from dlpatch.checkpoints.formats.reader import Reader
from dlpatch.checkpoints.formats.smooth_quant import SmoothQuant
from dlpatch.checkpoints.formats.weight_only import Awq, Gptq

__all__ = ["READERS"]

READERS: dict[str, type[Reader]] = {
    "modelslim": ModelSlim,
    "compressed_tensors": CompressedTensors,
    "gptq": Gptq,
    "awq": Awq,
    "fp8": Fp8,
    "mxfp4": Mxfp4,
    "smooth_quant": SmoothQuant,
}
