"""The cpu vendor's kernel for a contract."""

from dlpatch.kernels.limits import Limits
from dlpatch.vendors.cpu.kernels import KERNELS

NATIVE = {kernel.name: kernel for kernel in KERNELS}


def native(contract, spec):
    return NATIVE[contract.name](spec, Limits())
