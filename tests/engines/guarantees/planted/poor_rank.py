"""The second rank's device refuses the norm, and has streams for one graph only."""

import os

import dlpatch

pack = dlpatch.Pack("poor_rank", engine=os.environ["PLANTED_ENGINE"])


def is_poor():
    import torch

    return torch.distributed.get_rank() == 1


@pack.wrap("dlpatch.kernels.conformance.trial:Trial.refusal", reason="It is the fault.")
def refuse(original, self, kernel, spec):
    return "a planted refusal" if kernel.name == "rms_norm" and is_poor() else original(self, kernel, spec)


@pack.wrap("dlpatch.vendors.shared.stream_graph:StreamGraph.capture", reason="It is the fault.")
def capture(original, self, step, batch):
    from dlpatch.kernels.graph import CannotCapture

    if self._alive and is_poor():
        raise CannotCapture("a planted lack of streams")
    return original(self, step, batch)
