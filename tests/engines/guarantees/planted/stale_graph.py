"""A graph's replay does nothing, so its step repeats the result of the one before."""

import os

import dlpatch

pack = dlpatch.Pack("stale_graph", engine=os.environ["PLANTED_ENGINE"])
pack.replace("dlpatch.vendors.cpu.graph:CpuGraph.replay", reason="It is the fault.", name="replay")(
    lambda self, batch: None
)
