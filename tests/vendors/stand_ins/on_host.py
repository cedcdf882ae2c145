"""Moves a vendor's device to the host, as the `sitecustomize` of each stand-in folder asks."""

import sys
from dataclasses import replace
from types import SimpleNamespace

import wrapt

from tests.support.triton_interpreter import interpret_triton


def record_stream(tensor, stream):
    from tests.vendors.stand_ins.runtime import Stream

    if type(stream) is not Stream:
        raise TypeError(f"record_stream(): argument 's' must be torch.Stream, not {type(stream).__name__}")


def give_streams(module):
    """Gives one module's `torch` the streams and events that a device has and the host lacks."""
    from tests.vendors.stand_ins.runtime import Runtime

    module.torch = SimpleNamespace(
        **vars(module.torch) | {"Event": Runtime.Event, "cuda": Runtime("CUDAGraph")}
    )


def move_to_host(name, graph_class):
    def move(module):
        vendor = type(module.vendor)
        # The host cannot pin memory. Triton's interpreter runs the kernels that a device would compile.
        capabilities = replace(module.vendor.capabilities(), pinned_memory=False)
        vendor.capabilities = lambda self: capabilities
        if capabilities.triton:
            interpret_triton()
            wrapt.register_post_import_hook(capture_triton, "triton.runtime.interpreter")
            wrapt.register_post_import_hook(give_streams, "vllm.v1.worker.gpu.model_states.prompt_embeds")
        if vendor.device_type == "cuda":
            wrapt.register_post_import_hook(say_is_cuda, "torch")
            wrapt.register_post_import_hook(give_streams, "sglang.srt.managers.mm_utils")
        vendor.device_type, vendor.collective_backend = "cpu", "gloo"
        module.DRIVER_NODE = __file__

    def capture_triton(interpreter):
        from tests.vendors.stand_ins.runtime import opaque_kernel

        interpreter.GridExecutor.__call__ = opaque_kernel(interpreter.GridExecutor.__call__)

    def say_is_cuda(torch):
        def is_cuda(tensor):
            # torch itself would go on to ask a driver.
            return not tensor.is_meta and not sys._getframe(1).f_globals["__name__"].startswith("torch.")

        torch.Tensor.is_cuda = property(is_cuda)
        torch.Tensor.record_stream = record_stream

    def give_runtime(module):
        from tests.vendors.stand_ins.runtime import Runtime

        construct = module.GraphDevice.__init__

        def construct_on_stand_in(self, *args, **kwargs):
            construct(self, *args, **kwargs)
            self.api = Runtime(graph_class)

        module.GraphDevice.__init__ = construct_on_stand_in

    wrapt.register_post_import_hook(move, f"dlpatch.vendors.{name}")
    wrapt.register_post_import_hook(give_runtime, "dlpatch.vendors.shared.cuda_like")
