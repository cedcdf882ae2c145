"""A pack that writes down what data-parallel ranks exchange, and can give the vendor the limit that pads."""

import os
from dataclasses import replace

import dlpatch
from tests.engines.harness.running.probe import note

pack = dlpatch.Pack("replica_probe", engine="vllm")


@pack.wrap(
    "dlpatch.engines.vllm.runner.data_parallel:exchange_token_counts",
    reason="Tests check what the ranks agreed on.",
)
def note_agreement(original, num_tokens, is_prefill):
    counts, any_prefill = original(num_tokens, is_prefill)
    note("agreements", {"counts": counts, "prefilling": is_prefill, "any_prefill": any_prefill})
    return counts, any_prefill


@pack.wrap("dlpatch.kernels.peers:Peers.gather", reason="Tests check the padding.")
def note_gather(original, self, rows, counts):
    note("gathers", counts)
    return original(self, rows, counts)


@pack.wrap("dlpatch.engines.shared.active:context", reason="Tests choose whether ranks must be padded.")
def pad_ranks(original):
    context = original()
    context.limits = replace(
        context.limits, equal_tokens_across_ranks=os.environ["SUITE_PAD_RANKS"] == "True"
    )
    return context
