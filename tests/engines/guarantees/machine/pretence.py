"""A pack that pretends another host, and writes down each rank's threads and the size of its cache."""

import os

import dlpatch
from tests.engines.guarantees.machine.starts import CORES
from tests.engines.harness.running.probe import note

pack = dlpatch.Pack("pretence", engine=os.environ["DLPATCH_SUITE_ENGINE"])


@pack.wrap("dlpatch.vendors.cpu.host:memory", reason="Tests must not depend on the machine, or fill it.")
def memory(original, root=None):
    return (int(os.environ["SUITE_MEMORY"]),) * 2


@pack.wrap("dlpatch.vendors.cpu.host:physical_cores", reason="Tests check how ranks divide the cores.")
def physical_cores(original, root=None):
    return CORES


@pack.wrap("dlpatch.kernels.op:Op.__init__", reason="Tests check the cache that the kernels get.")
def note_cache(original, self, *args, **kwargs):
    original(self, *args, **kwargs)
    if self.name != "cache_write":
        return
    kernel, seen = type(self), set()

    def write(self, key, value, key_cache, value_cache, batch):
        import torch

        # lmdeploy's layers share one op.
        if key_cache.data_ptr() not in seen:
            seen.add(key_cache.data_ptr())
            size = key_cache.nbytes + value_cache.nbytes
            note("layers", {"bytes": size, "threads": torch.get_num_threads()})
        kernel.__call__(self, key, value, key_cache, value_cache, batch)

    self.__class__ = type(kernel.__name__, (kernel,), {"__call__": write, "__module__": kernel.__module__})
