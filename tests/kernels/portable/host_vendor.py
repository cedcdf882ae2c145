"""A vendor like one from `dlpatch new-vendor`, on the host, with Triton's interpreter and stand-in graphs."""

from dataclasses import replace

import wrapt

from dlpatch.kernels.limits import Limits
from dlpatch.vendors.portable import TritonVendor
from tests.support.triton_interpreter import interpret_triton


class InterpretedVendor(TritonVendor):
    name, device_type = "interpreted", "cpu"

    def capabilities(self):
        return replace(super().capabilities(), pinned_memory=False)

    def limits(self):
        return Limits(dtypes=("float32", "float16"), captures_graphs=True, shared_memory=227 * 1024, cores=2)

    def device(self):
        from dlpatch.vendors.shared.cuda_like import GraphDevice
        from tests.vendors.stand_ins.runtime import Runtime

        device = GraphDevice(self.device_type, "CUDAGraph")
        device.api = Runtime("CUDAGraph")
        return device


def _record_launches(interpreter):
    from tests.vendors.stand_ins.runtime import opaque_kernel

    interpreter.GridExecutor.__call__ = opaque_kernel(interpreter.GridExecutor.__call__)


interpret_triton()
wrapt.register_post_import_hook(_record_launches, "triton.runtime.interpreter")
vendor = InterpretedVendor()
