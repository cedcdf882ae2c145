"""Runs each case on the stand-ins and on vLLM's kernels, under Triton's interpreter. It prints JSON."""

import json
import os
from unittest import mock

from tests.support.triton_interpreter import interpret_triton

REAL_VOCABULARY = 151_936
WITH_A_REAL_VOCABULARY = ("grammars", "penalties", "biases")
SEEDS, DRAWS, LOGITS = 3, 300, [1.0, -float("inf"), 0.0, 2.0, -1.0]


def run_all(uses_hints=False):
    """Returns each case's results by name, the counts of its draws, and the kernels that have run."""
    import torch
    from triton.runtime.interpreter import InterpretedFunction

    from dlpatch.engines.vllm.stand_ins import step
    from tests.engines.vllm_tests.stand_ins import cases, steps

    launched, run = set(), InterpretedFunction.run

    def note(self, *args, **kwargs):
        launched.add(f"{self.fn.__module__}:{self.fn.__name__}")
        return run(self, *args, **kwargs)

    sizes = [(kind, seed, 333) for kind in steps.KINDS for seed in range(SEEDS)]
    results = {}
    # The kernel of prompt embeddings records an event, which the host lacks.
    with mock.patch.object(InterpretedFunction, "run", note), mock.patch("torch.Event"):
        for name, case in cases.CASES.items():
            for size in sizes + [("drafts", 0, REAL_VOCABULARY)] * (name in WITH_A_REAL_VOCABULARY):
                generated = steps.Step(*size)
                hints = step.Known(
                    generated.num_tokens, generated.drafts.max(), int(generated.total_len.max())
                )
                hints.is_decode = size[0] == "decodes"
                vars(step.known).update(vars(hints if uses_hints else step.Known()))
                results[name, size] = case(generated)
        draws = [cases.drawn(DRAWS, torch.tensor(LOGITS), draft) for draft in (None, 0)]
    return results, draws, launched


def main():
    interpret_triton()
    import torch

    import dlpatch

    dlpatch.apply(engine="vllm")
    from dlpatch.engines.vllm.patches.stand_ins import KERNELS

    (ours, our_draws, launched_by_ours), (hinted, _, _) = run_all(), run_all(uses_hints=True)
    dlpatch.revert()
    os.environ["DLPATCH_DISABLE"] = ",".join(f"vllm.{name}" for name in KERNELS)
    dlpatch.apply(engine="vllm")
    theirs, their_draws, launched = run_all()
    differences = {name: [] for name, _ in theirs}
    for (name, size), expected in theirs.items():
        for given in (ours, hinted):
            try:
                torch.testing.assert_close(given[name, size], expected, atol=1e-5, rtol=1e-5, equal_nan=True)
            except AssertionError as error:
                differences[name].append(f"{size}: {error}")
    kernels = {"launched": sorted(launched), "launched_by_ours": sorted(launched_by_ours)}
    print(json.dumps({"differences": differences, "draws": our_draws + their_draws, **kernels}))


if __name__ == "__main__":
    main()
