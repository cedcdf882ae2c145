"""Every attention layer's scale is 2% too high."""

import os
from dataclasses import replace

import dlpatch

pack = dlpatch.Pack("wrong_scale", engine=os.environ["PLANTED_ENGINE"])


@pack.wrap("dlpatch.engines.shared.layers.attention:CachedAttention.__init__", reason="It is the fault.")
def scale(original, self, context, spec):
    original(self, context, replace(spec, scale=spec.scale * 1.02))
