"""A pack that every engine process of the suite loads. It writes down what reaches the kernels.

That is how the suite sees batching, chunks, prefix hits and preemption without knowing the engine.
"""

import functools
import gc
import json
import os
import sys
from collections import Counter

import dlpatch
from tests.engines.harness.running.observations import MIXED_BATCH

pack = dlpatch.Pack("suite_probe", engine=os.environ["DLPATCH_SUITE_ENGINE"])
# Most of a start is imports, and a sixth of that is the collector.
gc.set_threshold(20_000)
COUNTED = Counter()
TRIALS = []


@pack.wrap("dlpatch.kernels.conformance.trial:Trial.run", reason="A trial is not the model's work.")
def skip_trials(original, *args, **kwargs):
    TRIALS.append(args)
    try:
        original(*args, **kwargs)
    finally:
        TRIALS.pop()


def note(kind, value):
    if TRIALS:
        return
    with open(f"{os.environ['DLPATCH_SUITE_NOTES']}/{os.getpid()}.{kind}", "a") as notes:
        notes.write(json.dumps(value) + "\n")


@pack.wrap("dlpatch.kernels.batch:Batch.__init__", reason="Tests check what was scheduled.")
def note_step(original, self, *args, **kwargs):
    original(self, *args, **kwargs)
    if not self.static:
        lengths = zip(self.query_lens, self.kv_lens, strict=True)
        note("steps", [(int(total - new), int(new)) for new, total in lengths])
        if simulator := sys.modules.get(f"dlpatch.vendors.{os.environ.get('DLPATCH_VENDOR')}.simulator"):
            note_waits(simulator)
    if os.environ.get("SUITE_LIST_TENSORS") and not TRIALS:
        list_tensors()


def note_waits(simulator):
    new = simulator.counts_so_far() - COUNTED
    COUNTED.update(new)
    note("waits", {place: count for place, count in new.items() if place.startswith("wait at")})


@pack.wrap("dlpatch.kernels.op:Op.__init__", reason="Tests check which kernels serve a model.")
def note_op(original, self, *args, **kwargs):
    original(self, *args, **kwargs)
    dtype = str(self.spec.dtype).removeprefix("torch.")
    held = {"experts": list(self.spec.held)} if self.name == "quantised_experts" else {}
    note("ops", {"name": self.name, "module": type(self).__module__, "dtype": dtype, **held})
    if os.environ.get("SUITE_REFUSE_MIXED") and self.name in ("paged_attention", "latent_attention"):
        self.__class__ = refusing_mixed_batches(type(self))


@pack.wrap("dlpatch.kernels.fallbacks:record", reason="Tests check that fallbacks are named.")
def note_fallback(original, op, reason, *args, **kwargs):
    note("fallbacks", (op, reason))
    return original(op, reason, *args, **kwargs)


@pack.wrap(
    "dlpatch.vendors.shared.stream_graph:StreamGraph.replay",
    requires={"has_streams": "yes"},
    reason="Tests check that decode steps are replayed.",
)
def note_replay(original, self, batch):
    note("replays", len(batch))
    original(self, batch)


@pack.wrap(
    "dlpatch.kernels.decode_graphs:DecodeGraphs.__call__", reason="Tests check that graphs serve steps."
)
def note_graph_step(original, self, batch, *inputs):
    bucket = self._buckets.get(self.size_for(batch))
    if bucket and bucket.captured:
        note("graph_steps", len(batch))
    return original(self, batch, *inputs)


@pack.wrap(
    "dlpatch.kernels.decode_graphs:DecodeGraphs._record", reason="Tests check what is captured, and when."
)
def note_capture(original, self, bucket, *args, **kwargs):
    size, blocks = bucket.batch.block_table.shape
    note("captures", {"size": size, "tokens": blocks * self._spare.block_size})
    return original(self, bucket, *args, **kwargs)


@pack.wrap(
    "triton.runtime.interpreter:InterpretedFunction.run",
    requires={"has_triton": "yes", "triton": "*"},
    reason="Tests check which of the engine's own kernels run.",
)
def note_triton(original, self, *args, **kwargs):
    note("triton", self.fn.__name__)
    return original(self, *args, **kwargs)


def refusing_mixed_batches(kernel):
    def attend(self, *args, **kwargs):
        batch = kwargs["batch"] if "batch" in kwargs else args[-1]
        if batch.mixes_cached_prefill:
            note("refusals", MIXED_BATCH)
            raise RuntimeError(MIXED_BATCH)
        return kernel.__call__(self, *args, **kwargs)

    return type(kernel.__name__, (kernel,), {"__call__": attend, "__module__": kernel.__module__})


@functools.cache
def list_tensors():
    """Notes every tensor but the smallest that is alive at the first step."""
    import torch

    gc.unfreeze()
    gc.collect()
    for held in gc.get_objects():
        if issubclass(type(held), torch.Tensor) and held.numel() >= 256 and not held.is_meta:
            storage = held.untyped_storage()
            note("tensors", {"address": storage.data_ptr(), "bytes": storage.nbytes()})
