"""Compiles the tier for a GPU that is not there, at real models' shapes, and prints each kernel's needs.

    python -m tests.kernels.portable.compiling TARGET DTYPE OP...

The ops run on tensors without memory, and each launch stops after its compilation.
"""

import json
import sys
from dataclasses import replace
from itertools import islice
from types import SimpleNamespace

import torch
import triton
from torch.utils._pytree import tree_map_only
from triton.backends.compiler import GPUTarget

from dlpatch.kernels import contracts as ops
from dlpatch.kernels import fallbacks
from dlpatch.kernels.conformance.call import Call
from dlpatch.kernels.inputs import TRIAL_TOKENS, Inputs
from dlpatch.kernels.limits import Limits
from dlpatch.kernels.portable.tier import KERNELS
from dlpatch.vendors.cuda import vendor
from tests.kernels.real_specs import real_specs

#: The last is another maker's, with the limits that a new vendor starts from.
TARGETS = {
    "sm90": (GPUTarget("cuda", 90, 32), vendor.limits()),
    "gfx942": (GPUTarget("hip", "gfx942", 64), Limits()),
}
# The cached and new tokens of each sequence: a decode, and a long prefill beside one.
STEPS = [(8191, 1)], [(0, 4096), (900, 1)]
# They reach every height of a product's tile, with one matrix and with hundreds.
TOKENS = 1, 48, 1024, 8192


class Weightless(Inputs):
    """Makes weights of their full size, which take no memory."""

    affordable = staticmethod(lambda sizes, steps: iter([tuple(sizes)]))

    def weights(self, *shape, high=None, dtype=None):
        return torch.empty(shape, dtype=dtype or (self.dtype if high is None else torch.uint8), device="meta")

    def normal(self, *shape, scale=1.0, dtype=None):
        if len(shape) == 2 and shape[0] > 1000:
            return torch.empty(shape, dtype=dtype or self.dtype, device="meta")
        return super().normal(*shape, scale=scale, dtype=dtype)


def specs_of(contract, dtype):
    yield from (spec for each, spec in real_specs(dtype) if each is contract and spec == spec.on_any_rank())
    if contract is ops.QuantisedExperts:
        sizes = {"experts": 128, "hidden_size": 2048, "intermediate_size": 768, "group_size": 128}
        yield ops.QuantisedExpertsSpec(dtype=dtype, projection="fp8_linear", **sizes)


def grown(call, tokens, **changes):
    """Returns the call with that many tokens, and the strides that it had."""
    old = len(call.arguments["batch"].slots) if "batch" in call.arguments else TRIAL_TOKENS

    def grow(x):
        shape = [tokens if size == old else size for size in x.shape]
        return torch.empty_strided(shape, x.stride(), dtype=x.dtype, device="meta")

    return replace(call, arguments=tree_map_only(torch.Tensor, grow, call.arguments) | changes)


def steps_of(call, make):
    if "batch" not in call.arguments:
        yield from (grown(call, tokens) for tokens in TOKENS)
        return
    for lengths in STEPS:
        batch = make.batch(lengths, 16)
        slots = torch.zeros(len(batch), dtype=torch.int32)
        batch = batch.replace(state_reads=slots, state_writes=slots)
        yield grown(call, len(batch.slots), batch=batch.to("meta"))
    if getattr(call.spec, "sliding_window", None):
        batch, _, _ = next(make.tree_batches(0))
        yield grown(call, len(batch.slots), batch=batch.to("meta"))


def compile_all(target, limits, dtype, names):
    """Yields each op's name and spec, with every kernel that it compiles."""
    driver = SimpleNamespace(
        get_current_device=lambda: 0, get_current_stream=lambda device: 0, get_current_target=lambda: target
    )
    triton.runtime.driver.set_active(driver)
    run, compiled = triton.JITFunction.run, {}

    def compile_only(self, *arguments, warmup, **named):
        kernel = run(self, *arguments, warmup=True, **named)
        compiled[kernel.hash] = kernel

    triton.JITFunction.run = compile_only
    for kernel in (kernel for kernel in KERNELS if kernel.name in names):
        contract, make = ops.CONTRACTS[kernel.name], Weightless(dtype, limits)
        for spec in specs_of(contract, dtype):
            if reason := kernel.unsupported(spec):
                fallbacks.record(kernel.name, reason)
                continue
            op = kernel(spec, limits)
            for _, arguments, _ in islice(contract.trial(make, spec), 1):
                for call in steps_of(Call(contract, spec, arguments), make):
                    op(*call.prepared(op))
            yield from ((kernel.name, spec, each) for each in compiled.values())
            compiled.clear()


if __name__ == "__main__":
    target, limits = TARGETS[sys.argv[1]]
    found = compile_all(target, limits, getattr(torch, sys.argv[2]), sys.argv[3:])
    kernels = [
        {"op": op, "spec": str(spec), "kernel": each.name, "shared_memory": each.metadata.shared}
        for op, spec, each in found
    ]
    print(json.dumps({"limit": limits.shared_memory, "kernels": kernels, "fallbacks": fallbacks.recorded()}))
