"""A pack that writes down which experts a layer's kernel gets, whenever they differ from the last time."""

import os

import dlpatch
from tests.engines.harness.running.probe import TRIALS, note

pack = dlpatch.Pack("placement_probe", engine=os.environ["DLPATCH_SUITE_ENGINE"])
LAYERS = {}


@pack.wrap("dlpatch.kernels.op:Op.__init__", order=-1, reason="Tests check that experts move.")
def watch_experts(original, self, *args, **kwargs):
    original(self, *args, **kwargs)
    if self.name in ("experts", "quantised_experts"):
        self.__class__ = noting(type(self))


def noting(kernel):
    def run(self, x, weights, ids, gate_up, down):
        note_experts(down[0] if isinstance(down, tuple | list) else down)
        return kernel.__call__(self, x, weights, ids, gate_up, down)

    return type(kernel.__name__, (kernel,), {"__call__": run, "__module__": kernel.__module__})


def note_experts(weight):
    from dlpatch.kernels import graph

    # No graph can read values on the host.
    if TRIALS or graph._refusals.get() is not None:
        return
    experts = weight.cpu().flatten(1).double().abs().sum(1).tolist()
    if LAYERS.get(id(weight)) != experts:
        LAYERS[id(weight)] = experts
        note("placements", {"layer": id(weight), "experts": experts})
