"""How SGLang spells the layouts of `suite/features/ranks/`."""

from dataclasses import replace

from tests.engines.suite.features.ranks import REBALANCE_STEPS, REDUNDANT_EXPERTS, by_header

OLDEST = "0.5.23"
on_replica = by_header


def with_arguments(options, **arguments):
    """Adds arguments for the offline API and for the server."""
    flags = list(options.server_arguments)
    for name, value in arguments.items():
        flags += ["--" + name.replace("_", "-"), *([] if value is True else [str(value)])]
    # SGLang divides a chunk among the replicas of attention.
    options = replace(options, chunk_tokens=options.chunk_tokens * arguments.get("attn_dp_size", 1))
    return replace(options, engine_arguments=options.engine_arguments | arguments, server_arguments=flags)


def spelled(options, layout):
    arguments, ranks = {"pp_size": layout.stages}, layout.tensor
    if layout.experts and layout.replicas > 1:
        ranks *= layout.replicas
        arguments |= {"attn_dp_size": layout.replicas, "moe_a2a_backend": "deepep"}
    else:
        arguments["dp_size"] = layout.replicas
    if layout.balanced:
        arguments |= {
            "enable_eplb": True,
            "ep_num_redundant_experts": REDUNDANT_EXPERTS,
            "eplb_rebalance_num_iterations": REBALANCE_STEPS,
        }
    return with_arguments(replace(options, ranks=ranks, expert_parallel=layout.experts), **arguments)


def serve(target, options):
    return target.serve(options)
