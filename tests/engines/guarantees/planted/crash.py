"""The worker runs out of memory once the model is loaded."""

import os

import dlpatch

pack = dlpatch.Pack("crash", engine=os.environ["PLANTED_ENGINE"])


@pack.wrap("dlpatch.engines.shared.layers.binder:bind_model", reason="It is the fault.")
def allocate(original, *args, **kwargs):
    raise RuntimeError("Device out of memory. Tried to allocate 2.00 GiB")
