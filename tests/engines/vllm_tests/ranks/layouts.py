"""How vLLM spells the layouts of `suite/features/ranks/`."""

import json
from dataclasses import replace

from tests.engines.suite.features.ranks import REBALANCE_STEPS, REDUNDANT_EXPERTS, by_header

OLDEST = "0.36"
OFTEN = {"num_redundant_experts": REDUNDANT_EXPERTS, "window_size": 4, "step_interval": REBALANCE_STEPS}
on_replica = by_header


def spelled(options, layout):
    arguments = options.engine_arguments | {"pipeline_parallel_size": layout.stages}
    flags = [*options.server_arguments, "--pipeline-parallel-size", str(layout.stages)]
    if layout.replicas > 1:
        flags += ["--data-parallel-size", str(layout.replicas), "--api-server-count", "1"]
    if layout.balanced:
        arguments |= {"enable_eplb": True, "eplb_config": OFTEN}
        flags += ["--enable-eplb", "--eplb-config", json.dumps(OFTEN)]
    changes = {"engine_arguments": arguments, "server_arguments": flags}
    return replace(options, ranks=layout.tensor, expert_parallel=layout.experts, **changes)


def serve(target, options):
    return target.serve(options)
