"""How lmdeploy spells the layouts of `suite/features/ranks/`. `../parallel/` has those with replicas."""

from dataclasses import replace

OLDEST = "0.17"


def spelled(options, layout):
    return replace(options, ranks=layout.ranks, expert_parallel=layout.experts)
