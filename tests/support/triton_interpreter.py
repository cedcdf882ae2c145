"""Runs Triton's kernels on the host, under its interpreter."""

import os
from dataclasses import replace

import wrapt


def interpret_triton():
    """Call it before Triton is imported."""
    os.environ["TRITON_INTERPRET"] = "1"
    # vLLM keeps a Triton that has no driver only if this is empty.
    wrapt.register_post_import_hook(lambda _: os.environ.update(CUDA_VISIBLE_DEVICES=""), "vllm.envs")
    wrapt.register_post_import_hook(_mend, "triton.runtime.interpreter")
    wrapt.register_post_import_hook(hasten, "triton.runtime.interpreter")
    wrapt.register_post_import_hook(_fill, "triton.language.extra.libdevice")


def _mend(interpreter):
    import numpy as np

    binary_op = interpreter.InterpreterBuilder.binary_op

    # The result of a comparison keeps the type of its operands, so it is no mask once it is broadcast.
    def typed_binary_op(self, left, right, op):
        result = binary_op(self, left, right, op)
        return (
            interpreter.TensorHandle(result.data, interpreter.tl.int1)
            if result.data.dtype == np.bool_
            else result
        )

    interpreter.InterpreterBuilder.binary_op = typed_binary_op


def hasten(interpreter):
    """Most of its time goes to checks of overflow that it never reports, and to patching itself again."""
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=False)
    patch, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def patch_once(function):
        if function.__module__ not in patched:
            patched.add(function.__module__)
            return patch(function)

    def launch_afresh(self, *args, **kwargs):
        patched.clear()
        return launch(self, *args, **kwargs)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch_afresh


def _fill(libdevice):
    """Each backend gives this module its own functions, and the interpreter none."""
    import numpy as np

    def elementwise(function):
        return lambda x: type(x)(type(x.handle)(function(x.handle.data), x.dtype.scalar), x.type)

    libdevice.tanh, libdevice.log1p = elementwise(np.tanh), elementwise(np.log1p)
